"""The models that train when a job names none.

Each is openly licensed and ungated, has safetensors, and needs no remote code. Those for a GPU are
sized for full fine-tuning on a single card of 16 GB.
"""

from typing import NamedTuple

from tunewell.data.columns import Roles
from tunewell.data.media import kinds
from tunewell.models.heads import CLASSIFIER, EMBEDDER, IMAGE_CLASSIFIER
from tunewell.tasks.base import Task
from tunewell.tasks.mlm import Mlm
from tunewell.tasks.preference.reward import Reward
from tunewell.tasks.qa import Qa
from tunewell.tasks.retrieval.reranker import Reranker
from tunewell.tasks.tag.task import Tag


class BySize(NamedTuple):
    """A model for a CPU, and one for a GPU or a TPU."""

    small: str
    large: str


class Defaults(NamedTuple):
    """The default models for one kind of job."""

    purpose: str  # This completes "the default for".
    english: BySize
    multilingual: BySize | None = None  # None if the language makes no difference


def _either(model: str) -> BySize:
    return BySize(model, model)


_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_MULTILINGUAL_MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_QWEN = "Qwen/Qwen2.5-0.5B-Instruct"
_ROBERTA = "FacebookAI/roberta-base"
_XLM_ROBERTA = "FacebookAI/xlm-roberta-base"

# A classifier starts from a head that is fitted on pooled features, which an embedding model has
# been trained to give.
TEXTS = Defaults(
    "classifying texts",
    BySize(_MINILM, "sentence-transformers/all-MiniLM-L12-v2"),
    _either(_MULTILINGUAL_MINILM),
)
PAIRS = Defaults(
    "classifying pairs of texts",
    BySize(_MINILM, _ROBERTA),
    BySize(_MULTILINGUAL_MINILM, _XLM_ROBERTA),
)
EMBEDDINGS = Defaults(
    "embeddings",
    BySize(_MINILM, "sentence-transformers/all-mpnet-base-v2"),
    _either(_MULTILINGUAL_MINILM),
)
RERANKING = Defaults(
    "reranking",
    _either("cross-encoder/ms-marco-MiniLM-L6-v2"),
    _either("cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"),
)
# These tell capitals from small letters, by which names are recognised.
WORDS = Defaults(
    "tagging and masking words",
    BySize("distilbert/distilroberta-base", _ROBERTA),
    BySize("distilbert/distilbert-base-multilingual-cased", _XLM_ROBERTA),
)
ANSWERS = Defaults(
    "question answering",
    BySize("distilbert/distilbert-base-cased-distilled-squad", "deepset/roberta-base-squad2"),
    _either("deepset/xlm-roberta-base-squad2"),
)
CONVERSATIONS = Defaults(
    "language models",
    BySize("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"),
    _either(_QWEN),
)
TOOL_CALLS = Defaults("conversations with tools", _either(_QWEN))  # SmolLM2's template has none.
IMAGES = Defaults("classifying images", BySize("facebook/dinov2-small", "facebook/dinov2-base"))
CONVERSATIONS_WITH_IMAGES = Defaults(
    "conversations with images", _either("HuggingFaceTB/SmolVLM-256M-Instruct")
)
ALL = (
    TEXTS, PAIRS, EMBEDDINGS, RERANKING, WORDS, ANSWERS, CONVERSATIONS, TOOL_CALLS, IMAGES,
    CONVERSATIONS_WITH_IMAGES,
)  # fmt: skip
_BY_HEAD = {
    CLASSIFIER: TEXTS,
    IMAGE_CLASSIFIER: IMAGES,
    EMBEDDER: EMBEDDINGS,
    Tag.head: WORDS,
    Mlm.head: WORDS,
    Qa.head: ANSWERS,
}
_CONVERSATIONS_BY_MEDIA = {"image": CONVERSATIONS_WITH_IMAGES}


def for_task(task: type[Task], roles: Roles) -> Defaults | None:
    """Return the default models for a task on rows with these roles, or None if it has none.

    A user's own task gets those of its head.
    """
    head = task.head
    media = kinds.of_roles(roles)
    if media and not head.media:
        return _CONVERSATIONS_BY_MEDIA.get(media.role) if head.is_generative else None
    if head.is_generative or issubclass(task, Reward):
        return TOOL_CALLS if "tools" in roles else CONVERSATIONS
    if issubclass(task, Reranker):
        return RERANKING
    defaults = _BY_HEAD.get(head)
    return PAIRS if defaults is TEXTS and "text_pair" in roles else defaults


def names() -> set[str]:
    """Return the Hub ids of all default models."""
    return {name for each in ALL for name in (*each.english, *(each.multilingual or ()))}
