"""The list of heads, and how the head of a saved model or adapter is recognised."""

from typing import Any

from tunewell.errors import Refused
from tunewell.files import read_json
from tunewell.models.heads import (
    auto_classes,
    causal_lm,
    embedding,
    image_classification,
    masked_lm,
    question_answering,
    sequence_classification,
    token_classification,
)
from tunewell.models.heads.base import Head
from tunewell.models.loading.source import ModelSource

# If a model's files suit several heads, the first of them is taken.
HEADS: list[Head] = [
    sequence_classification.CLASSIFIER,
    token_classification.TAGGER,
    question_answering.QUESTION_ANSWERER,
    image_classification.IMAGE_CLASSIFIER,
    embedding.EMBEDDER,
    causal_lm.LANGUAGE_MODEL,
    masked_lm.MASKED_LM,
]


def for_model(asked: Head | None, source: ModelSource, config: Any) -> Head:
    """Return the head that a model runs with: the one asked for, or else its saved one.

    A model that can have one head only, such as an image model, gets that one or is refused.
    """
    if asked is None:
        return of_saved_model(source, config)
    for head in HEADS:
        if head.media is None or not head.claims(config):
            continue
        if not asked.includes(head):
            raise Refused(
                f"model: {source.name} classifies {head.media.plural}, and can't be "
                f"{asked.title}. Choose another model, or set task=classify."
            )
        return head
    return asked


def of_saved_model(source: ModelSource, config: Any) -> Head:
    """Recognise the head that a model was saved with, and refuse one that tunewell lacks."""
    for head in HEADS:
        if head.is_evident_in(source, config):
            return head
    if source.base:
        task_type = task_type_of(read_json(source.folder / "adapter_config.json"))
        if task_type:
            of_adapter = of_task_type(task_type)
            if of_adapter is None:
                raise _unknown(source, f"an adapter for {task_type}")
            return of_adapter
    for head in HEADS:
        if head.is_named_in(config):
            return head
    classes = ", ".join(config.architectures or ())
    raise _unknown(source, classes or "no architecture is named in its config")


def of_model_class(name: str) -> Head | None:
    """Return the head that a class such as `BertForMaskedLM` has, going by its name alone."""
    return next((head for head in HEADS if name.endswith(head.class_endings)), None)


def of_task_type(task_type: str | None) -> Head | None:
    """Return the head of an adapter with this task type, if tunewell has it."""
    return next((head for head in HEADS if task_type in head.task_types), None)


def task_type_of(adapter_settings: dict[str, Any]) -> str | None:
    """Return the task type in an adapter's config, or the one that its model's class implies."""
    if adapter_settings.get("task_type"):
        return str(adapter_settings["task_type"])
    class_name = (adapter_settings.get("auto_mapping") or {}).get("base_model_class", "")
    head = of_model_class(class_name)
    return head.task_types[0] if head and not head.is_known_to_peft else None


def of_adapter(adapter_settings: dict[str, Any]) -> Head | None:
    """Return the head that an adapter's config implies, if it implies one that tunewell has."""
    return of_task_type(task_type_of(adapter_settings))


def auto_class_of_adapter(source: ModelSource, settings: dict[str, Any], config: Any) -> Any:
    """Return the class of transformers that builds the base model which an adapter sits on."""
    import transformers

    task_type = settings.get("task_type")
    if task_type and (head := of_task_type(task_type)):
        return head.auto_class(source, config, task_type)
    # Without a task type, PEFT notes the model's class.
    class_name = (settings.get("auto_mapping") or {}).get("base_model_class")
    class_name = class_name or next(iter(config.architectures or ()), "")
    names = [head.auto_class_name_for(each) for head in HEADS for each in head.task_types]
    # AutoModel goes last, since it builds some classes with heads too.
    names.sort(key=lambda name: name == "AutoModel")
    for name in [*names, auto_classes.MULTIMODAL]:
        if auto_classes.model_class_name(name, config) == class_name:
            return getattr(transformers, name)
    raise Refused("adapter_config.json has no task_type. Add one, such as CAUSAL_LM or SEQ_CLS.")


def _unknown(source: ModelSource, saved_as: str) -> Refused:
    return Refused(
        f"model: {source.name} has no head that tunewell can run ({saved_as}). Train it first, "
        "or name a classifier, a tagger, a language model or an embedding model."
    )
