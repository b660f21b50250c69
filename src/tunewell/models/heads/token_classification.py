"""The head that gives logits of the tags for each token, as in named entity recognition."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tunewell.data.labels.targets import Targets
from tunewell.models.heads.card_code import CardCode, Usage
from tunewell.models.heads.labelled import LabelledHead, label_names

if TYPE_CHECKING:
    from tunewell.job.schema import Job


class TokenClassification(LabelledHead):
    """Scores each of the job's tags for each token."""

    title = "a tagger"
    auto_class_name = "AutoModelForTokenClassification"
    class_endings = ("ForTokenClassification",)
    task_types = ("TOKEN_CLS",)
    pipeline_tag = "token-classification"
    label_roles = ("tags", "spans")
    label_kind = "tags"
    # Whether it has learned a tag at every token, so that an entity may begin or end in a word.
    settings = ("splits_words",)
    page_view = "entities"

    def saved_targets(self, config: Any) -> Targets:
        return Targets("tags", label_names(config), settings=self._settings_in(vars(config)))

    def usage(self, card: CardCode, job: Job, facts: Mapping[str, Any]) -> Usage:
        strategy = "simple" if facts.get("splits_words") else "first"
        lines = card.pipeline("tagger", f'aggregation_strategy="{strategy}"')
        return Usage([*lines, 'result = tagger("Your text")'], _notes(card, facts))


def _notes(card: CardCode, facts: Mapping[str, Any]) -> list[str]:
    """Return the card's paragraphs on how the pipeline's entities may differ from `predict`'s."""
    if facts.get("splits_words"):
        notes = [
            "This model was trained on entities that begin or end within a word, and tags every "
            'token, so use `aggregation_strategy="simple"`. It follows each token\'s likeliest '
            "tag, whereas `tunewell predict` cuts a word only where that is far likelier than "
            "keeping it whole. So the pipeline may return a piece of a word where the model is "
            "unsure."
        ]
    else:
        notes = [
            'Each word\'s tag is that of its first token, so use `aggregation_strategy="first"`. '
            "With a tokenizer that is not WordPiece, the pipeline splits words only at spaces, so "
            "it joins punctuation to the word before it."
        ]
    tags = card.config.get("id2label", {}).values()
    if not all(tag == "O" or tag.startswith(("B-", "I-")) for tag in tags):
        notes.append(
            "The pipeline knows only B- and I-, and joins neighbours of any other one tag."
        )
    return notes


TAGGER = TokenClassification()
