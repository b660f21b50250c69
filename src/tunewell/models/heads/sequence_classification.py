"""The head that gives logits for a whole text: of classifiers, rerankers and reward models."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from tunewell.data.labels.targets import Targets
from tunewell.models.heads.base import first_class_loss
from tunewell.models.heads.card_code import CardCode, Usage
from tunewell.models.heads.labelled import LabelledHead, label_names, or_one_score, output_layer
from tunewell.models.loading import pooling_layer

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.job.schema import Job
    from tunewell.models.batch import Batch
    from tunewell.models.heads.protocols import NetworkView

# The `problem_type` of transformers for each kind of targets.
PROBLEM_TYPES = {
    "single": "single_label_classification",
    "multiple": "multi_label_classification",
    "number": "regression",
}


class SequenceClassification(LabelledHead):
    """Pools a text's tokens as the model's own class does, and scores each label."""

    title = "a classifier"
    auto_class_name = "AutoModelForSequenceClassification"
    class_endings: ClassVar[tuple[str, ...]] = ("SequenceClassification",)
    task_types = ("SEQ_CLS",)
    pipeline_tag = "text-classification"
    column_topics = ("classification",)
    scores_labels = True
    label_roles = ("label", "score")
    settings = (pooling_layer.CONFIG_KEY,)
    fast_paths = ("first-token",)
    poolings = ("first", "last", "mean")
    routes = ("/predict", "/rerank")
    page_view = "labels"

    def job_keys(self, *, reads_labels: bool, has_predictions: bool) -> list[str]:
        return ["data.label_type", "data.label_separator"] if reads_labels else []

    def gives_one_score(self, config: Any) -> bool:
        return bool(config.num_labels == 1)

    def adjust_config(self, config: Any, tokenizer: Any) -> None:
        """Set the pad id, by which a decoder's head finds the end of a text."""
        config.get_text_config().pad_token_id = tokenizer.pad_token_id

    def set_up(self, model: Any, targets: Targets, new: set[str] | None, seed: int) -> None:
        saved_pooling = pooling_layer.pooling_of(model.config)
        super().set_up(model, targets, new, seed)
        pooling = saved_pooling or targets.settings.get(pooling_layer.CONFIG_KEY)
        if pooling and not saved_pooling:
            pooling_layer.add(model, pooling)
        config = model.config
        if pooling:
            setattr(config, pooling_layer.CONFIG_KEY, pooling)
        if targets.fitted_head and targets.fitted_head.centre is not None:
            pooling_layer.set_centre(model, targets.fitted_head.centre)
        kind = or_one_score(targets).kind
        config.problem_type = PROBLEM_TYPES[kind]
        if kind == "number":  # or CrossEncoder would put a sigmoid on the score
            vars(config).pop("sbert_ce_default_activation_function", None)
            config.sentence_transformers = {"activation_fn": "torch.nn.modules.linear.Identity"}

    def freeze_fixed_weights(self, model: Any) -> None:
        if pooling_layer.pooling_of(model.config):
            pooling_layer.freeze(model, output_layer(model))

    def saved_targets(self, config: Any) -> Targets:
        kinds = {problem: kind for kind, problem in PROBLEM_TYPES.items()}
        usual_kind = "number" if config.num_labels == 1 else "single"
        names = label_names(config)
        targets = super().saved_targets(config)
        targets.kind = kinds.get(config.problem_type, usual_kind)
        targets.naming = names
        thresholds = getattr(config, "thresholds", None)
        if isinstance(thresholds, dict) and set(thresholds) == set(names):
            targets.thresholds = [thresholds[name] for name in names]
        least_logit = getattr(config, "least_logit", None)
        if isinstance(least_logit, float):
            targets.least_logit = least_logit
        return targets

    def needed_in_adapter(self, missing: set[str]) -> set[str]:
        return missing  # the pooler too, which the logits pass through

    def forward(self, network: NetworkView, batch: Batch) -> Tensor:
        """Return the logits, [segments, classes]."""
        return self.read_output(network.core(**network.padded_inputs(batch))).float()

    def outputs(self, network: NetworkView, batch: Batch) -> Tensor:
        return network.class_logits(batch)  # Under XLA, `blocks.install` replaces this method.

    def probe(self, network: NetworkView, batch: Batch) -> Tensor:
        return first_class_loss(network.class_logits(batch))

    def adapt_to_packing(self, network: NetworkView) -> None:
        """Run the backbone on packed tokens, and pad its output again before the head reads it.

        The heads of transformers pool once for each row, so a packed row would give only one
        result.
        """
        context = network.context

        def unpacked(hidden: Tensor) -> Tensor:
            # [1, tokens, width] to [segments, longest, width]
            if hidden.shape[1] == len(context.batch.lengths):  # the first tokens alone
                return hidden.transpose(0, 1)
            return context.batch.padded(hidden.squeeze(0))

        network.patch_body(lambda: network.packed_inputs(context.batch), unpacked)

    def label_scores(self, output: Tensor, targets: Targets, *, raw: bool = False) -> list[float]:
        if not raw and targets.kind != "number":
            output = output.softmax(0) if targets.kind == "single" else output.sigmoid()
        return list(output.tolist())

    def usage(self, card: CardCode, job: Job, facts: Mapping[str, Any]) -> Usage:
        lines, arguments = self._example_call(card, job)
        problem = card.config.get("problem_type")
        if problem == PROBLEM_TYPES["number"]:
            arguments.append('function_to_apply="none"')
        if problem != PROBLEM_TYPES["multiple"]:
            return Usage([*lines, f"result = classifier({', '.join(arguments)})"])
        arguments.append("top_k=classifier.model.config.num_labels")
        lines += [
            f"scores = classifier({', '.join(arguments)})",
            'thresholds = getattr(classifier.model.config, "thresholds", {})',
            "result = [each for each in scores "
            'if each["score"] >= thresholds.get(each["label"], 0.5)]',
        ]
        return Usage(lines)

    def _example_call(self, card: CardCode, job: Job) -> tuple[list[str], list[str]]:
        """Return the card's lines that define `classifier`, and the arguments to call it with."""
        roles = job.data.columns.roles()
        lines = card.pipeline("classifier")
        truncation = f"truncation=True, max_length={job.data.max_length}"
        if "chosen" in roles and card.has_template:
            lines += [
                "messages = [",
                '    {"role": "user", "content": "Your question"},',
                '    {"role": "assistant", "content": "Your text"},',
                "]",
                "text = classifier.tokenizer.apply_chat_template(messages, tokenize=False)",
            ]
            return lines, ["text", truncation, "add_special_tokens=False"]
        if {"text_pair", "positive", "chosen"} & set(roles):
            return lines, ['{"text": "Your question", "text_pair": "Your text"}', truncation]
        return lines, ['"Your text"', truncation]


CLASSIFIER = SequenceClassification()
