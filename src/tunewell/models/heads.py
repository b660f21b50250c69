"""The heads that a model can train with, and the one place that chooses a model's class.

Tasks share heads. Loading, LoRA, the fast paths and the exporters ask about the head, never about
the task. Needs no torch until a class is chosen.
"""

from dataclasses import dataclass
from typing import Any, Literal

from tunewell.data.media.base import Media
from tunewell.data.media.images.kind import IMAGES
from tunewell.errors import Refused
from tunewell.files import read_json
from tunewell.models.loading.source import ModelSource

# pooled: logits for a whole text. vocabulary: logits for each next token. embedding: a vector.
# tokens: logits of some classes for each token. masked: logits for each token that is hidden.
Output = Literal["pooled", "vocabulary", "embedding", "tokens", "masked"]

# By PEFT's task type. Those that no head has are for merging other tools' adapters.
AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "MASKED_LM": "AutoModelForMaskedLM",  # which PEFT lacks: its adapters note their class instead
    "IMAGE_CLS": "AutoModelForImageClassification",  # likewise
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


@dataclass(frozen=True)
class Head:
    title: str  # for messages
    output: Output
    token_field: str  # the field of an example that it reads beside the tokens
    peft_task_types: tuple[str, ...]  # a second is for encoder-decoders
    class_endings: tuple[str, ...]  # of the `architectures` in a saved config
    pipeline_tag: str
    library: str = "transformers"  # which loads the saved model
    reads_text: bool = True
    media: Media | None = None  # the kind that the model is given in place of tokens

    @property
    def is_generative(self) -> bool:
        return self.output == "vocabulary"

    @property
    def has_classes(self) -> bool:
        """Whether its last layer is sized for the job's labels."""
        return self.output in ("pooled", "tokens")

    def peft_task_type(self, config: Any) -> str:
        return self.peft_task_types[-1 if config.is_encoder_decoder else 0]


CLASSIFIER = Head(
    title="a classifier",
    output="pooled",
    token_field="token_type_ids",
    peft_task_types=("SEQ_CLS",),
    class_endings=("SequenceClassification",),
    pipeline_tag="text-classification",
)
IMAGE_CLASSIFIER = Head(
    title="an image classifier",
    output="pooled",
    token_field="token_type_ids",
    peft_task_types=("IMAGE_CLS",),
    class_endings=("ForImageClassification", "ForImageClassificationWithTeacher"),
    pipeline_tag="image-classification",
    reads_text=False,
    media=IMAGES,
)
LANGUAGE_MODEL = Head(
    title="a language model",
    output="vocabulary",
    token_field="loss_mask",
    peft_task_types=("CAUSAL_LM", "SEQ_2_SEQ_LM"),
    class_endings=("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"),
    pipeline_tag="text-generation",
)
EMBEDDER = Head(
    title="an embedding model",
    output="embedding",
    token_field="pooling_mask",
    peft_task_types=("FEATURE_EXTRACTION",),
    class_endings=(),  # it is known by sentence-transformers' files
    pipeline_tag="sentence-similarity",
    library="sentence-transformers",
)
TAGGER = Head(
    title="a tagger",
    output="tokens",
    token_field="token_type_ids",
    peft_task_types=("TOKEN_CLS",),
    class_endings=("ForTokenClassification",),
    pipeline_tag="token-classification",
)
MASKED_LM = Head(
    title="a masked language model",
    output="masked",
    token_field="loss_mask",
    peft_task_types=("MASKED_LM",),
    class_endings=("ForMaskedLM",),
    pipeline_tag="fill-mask",
)
HEADS = (CLASSIFIER, LANGUAGE_MODEL, EMBEDDER, TAGGER, MASKED_LM, IMAGE_CLASSIFIER)
UNKNOWN_TO_PEFT = (MASKED_LM, IMAGE_CLASSIFIER)


def auto_class(peft_task_type: str, config: Any, *, whole: bool = True) -> Any:
    """transformers' class that loads a model of this config with that head.

    Unless `whole`, a language model comes without its parts for images and sound, if it can.
    """
    import transformers

    if peft_task_type == "CAUSAL_LM" and _is_saved_with_towers(config):
        has_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if whole or not has_text_class:
            return transformers.AutoModelForImageTextToText
    if peft_task_type == "FEATURE_EXTRACTION" and "t5" in config.model_type:
        return transformers.AutoModelForTextEncoding  # its encoder alone
    return getattr(transformers, AUTO_CLASSES[peft_task_type])


def is_for_images(config: Any) -> bool:
    """Whether transformers classifies images with this kind of model, and no texts."""
    from transformers.models.auto import modeling_auto as names

    for_images = config.model_type in names.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    for_texts = config.model_type in names.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    return for_images and not for_texts


def _is_saved_with_towers(config: Any) -> bool:
    """Whether the causal class would be another than the multimodal one that was saved."""
    import transformers

    if config.get_text_config() is config:
        return False
    names = [
        getattr(mapping.get(type(config), None), "__name__", None)
        for mapping in (
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        )
    ]
    return names[0] in (config.architectures or names[:1]) and names[0] not in (None, names[1])


def fits_whole_model(source: ModelSource, config: Any) -> bool:
    """False for an adapter that was trained on a multimodal model's text part alone."""
    if not source.base or not _is_saved_with_towers(config):
        return True
    from tunewell.models.weights import shards

    return any("language_model" in key for key in shards.Tensors(source.weight_files()))


def is_saved_with(head: Head, spec: Any, labels: list[str]) -> bool:
    """Whether a `ModelSpec`'s files hold this head, trained for at least one of the `labels`."""
    if not labels:
        return head.output in ("vocabulary", "masked")
    classes = spec.config.architectures or []
    if not any(name.endswith(head.class_endings) for name in classes):
        return False
    known = {str(name).casefold() for name in spec.config.id2label.values()}
    gives_one_score = len(labels) == len(known) == 1
    return gives_one_score or any(label.casefold() in known for label in labels)


def task_type_of(adapter_settings: dict[str, Any]) -> str | None:
    """An adapter's task type, which for some heads only its class tells."""
    class_name = (adapter_settings.get("auto_mapping") or {}).get("base_model_class", "")
    for head in UNKNOWN_TO_PEFT:
        if not adapter_settings.get("task_type") and class_name.endswith(head.class_endings):
            return head.peft_task_types[0]
    return adapter_settings.get("task_type")


def of_adapter(peft_task_type: str | None) -> Head | None:
    return next((head for head in HEADS if peft_task_type in head.peft_task_types), None)


def has_sentence_layout(source: ModelSource) -> bool:
    """Whether sentence-transformers' files say how to pool the model's output."""
    file = source.folder_with("modules.json") / "modules.json"
    return file.is_file() and b".Pooling" in file.read_bytes()


def of_saved_model(source: ModelSource, config: Any) -> Head:
    """Recognises the head that a model was saved with, and refuses any other."""
    classes = config.architectures or []
    for classifier in (CLASSIFIER, TAGGER, IMAGE_CLASSIFIER):
        if any(name.endswith(classifier.class_endings) for name in classes):
            return classifier
    if has_sentence_layout(source):
        return EMBEDDER
    if source.base:
        peft_task_type = task_type_of(read_json(source.folder / "adapter_config.json"))
        head = of_adapter(peft_task_type)
        if head:
            return head
        if peft_task_type:
            raise _unknown(source, f"an adapter for {peft_task_type}")
    if any(_is_language_model(name, config) for name in classes):
        return LANGUAGE_MODEL
    if any(name.endswith(MASKED_LM.class_endings) for name in classes):
        return MASKED_LM
    raise _unknown(source, ", ".join(classes) or "no architecture is named in its config")


def _is_language_model(class_name: str, config: Any) -> bool:
    if class_name.endswith(LANGUAGE_MODEL.class_endings):
        return True
    import transformers

    # A few have other names, such as MarianMTModel.
    mapping = getattr(
        transformers, AUTO_CLASSES[LANGUAGE_MODEL.peft_task_type(config)]
    )._model_mapping
    return type(config) in mapping and getattr(mapping[type(config)], "__name__", "") == class_name


def _unknown(source: ModelSource, saved_as: str) -> Refused:
    return Refused(
        f"model: {source.name} has no head that tunewell can run ({saved_as}). Train it first, "
        "or name a classifier, a tagger, a language model or an embedding model."
    )
