"""Goes into MLflow beside a model that its transformers flavour can't load. Needs no tunewell."""

import base64
import io
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

MAX_NEW_TOKENS = 256
FLOAT32 = {"dtype": "float32"}  # Half precision would round away much of what an adapter adds.


class Model:
    """Serves a saved model on texts, and gives vectors, labels with scores, or continuations.

    A text's entities, or the words for its mask, come as JSON. An image goes in as base64.
    """

    def __init__(self, folder: Path) -> None:
        self._sentence_model: Any = None
        self._classifier: Any = None
        self._finder: Any = None
        self._image_classifier: Any = None
        os.environ.setdefault("USE_HUB_KERNELS", "0")  # or transformers may fetch code to run
        if (folder / "modules.json").exists():
            from sentence_transformers import SentenceTransformer

            self._sentence_model = SentenceTransformer(str(folder), model_kwargs={**FLOAT32})
            _compute_in_float32(self._sentence_model)
            return

        import transformers

        if not (folder / "tokenizer_config.json").exists():
            self._load_image_classifier(folder)
            return
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        if not (folder / "adapter_config.json").exists():
            self._model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, **FLOAT32)
            self._generation = self._model.generation_config
        elif (folder / "config.json").exists():  # which an adapter has only for its labels
            self._load_classifier_adapter(folder)
        elif "ForMaskedLM" in (folder / "adapter_config.json").read_text(encoding="utf-8"):
            model = _load_adapter(folder, transformers.AutoModelForMaskedLM, len(self._tokenizer))
            self._finder = transformers.pipeline("fill-mask", model, tokenizer=self._tokenizer)
        else:
            self._load_generative_adapter(folder)

    def _load_image_classifier(self, folder: Path) -> None:
        import transformers

        auto_class = transformers.AutoModelForImageClassification
        if (folder / "adapter_config.json").exists():
            model = _load_adapter(folder, auto_class)
        else:
            model = auto_class.from_pretrained(folder, **FLOAT32)
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        self._image_classifier = transformers.pipeline(
            "image-classification", model, image_processor=processor
        )

    def _load_classifier_adapter(self, folder: Path) -> None:
        import transformers

        config = transformers.AutoConfig.from_pretrained(folder)
        tokens = len(self._tokenizer)
        if config.architectures[0].endswith("ForTokenClassification"):
            self._finder = transformers.pipeline(
                "token-classification",
                _load_adapter(folder, transformers.AutoModelForTokenClassification, tokens),
                tokenizer=self._tokenizer,
                aggregation_strategy="simple" if getattr(config, "splits_words", 0) else "first",
            )
            return
        model = _load_adapter(folder, transformers.AutoModelForSequenceClassification, tokens)
        self._classifier = transformers.pipeline(
            "text-classification", model, tokenizer=self._tokenizer
        )

    def _load_generative_adapter(self, folder: Path) -> None:
        import peft
        import transformers

        auto_class: Any = transformers.AutoModelForCausalLM
        if peft.PeftConfig.from_pretrained(str(folder)).task_type == "SEQ_2_SEQ_LM":
            auto_class = transformers.AutoModelForSeq2SeqLM
        self._model = _load_adapter(folder, auto_class, len(self._tokenizer))
        self._generation = transformers.GenerationConfig.from_pretrained(folder)
        self._model.generation_config = self._generation

    def predict(self, texts: Any, params: dict[str, Any] | None = None) -> Any:
        """Return a result for each text: of a string, a list, or a DataFrame's first column."""
        if hasattr(texts, "columns"):
            texts = texts.iloc[:, 0]
        if isinstance(texts, str):
            texts = [texts]
        texts = [str(text) for text in texts]
        if self._sentence_model is not None:
            return self._sentence_model.encode(texts)
        if self._image_classifier is not None:
            from PIL import Image

            files = [io.BytesIO(base64.b64decode(text.rpartition(",")[2])) for text in texts]
            return [self._image_classifier(Image.open(file))[0] for file in files]
        if self._classifier is not None:
            return self._classifier(texts, truncation=True)
        if self._finder is not None:
            return [json.dumps(self._finder(text), default=float) for text in texts]
        return [self._generate(text) for text in texts]

    def _generate(self, text: str) -> str:
        """Generate the greedy continuation of one text."""
        config = self._model.config
        text = (getattr(self._generation, "prompt_prefix", None) or "") + text
        inputs = self._tokenizer(text, return_tensors="pt", return_token_type_ids=False)
        # A decoder's output begins with its prompt.
        start = 0 if config.is_encoder_decoder else inputs["input_ids"].shape[1]
        max_length = getattr(config, "max_position_embeddings", start + MAX_NEW_TOKENS)
        tokens = self._model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=max(1, min(MAX_NEW_TOKENS, max_length - start)),
        )
        return str(self._tokenizer.decode(tokens[0, start:], skip_special_tokens=True))


class FunctionModel:
    """Serves a model that has no pipeline, by calling `function(model, tokenizer, *texts)`.

    Args:
        folder: The saved model or adapter.
        auto_class_name: The class of transformers that loads it.
        function: Gives the result for one row.
        columns: The names of the function's texts, which a request has as its columns.
        settings: The keys of the saved config that an adapter's base model must be given.
    """

    def __init__(
        self,
        folder: Path,
        auto_class_name: str,
        function: Callable[..., Any],
        columns: list[str],
        settings: list[str],
    ) -> None:
        os.environ.setdefault("USE_HUB_KERNELS", "0")  # or transformers may fetch code to run
        import transformers

        self._function = function
        self._columns = columns
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        auto_class = getattr(transformers, auto_class_name)
        if not (folder / "adapter_config.json").exists():
            self._model = auto_class.from_pretrained(folder, **FLOAT32)
            return
        self._model = _load_adapter(folder, auto_class, len(self._tokenizer))
        if settings:
            saved = json.loads((folder / "config.json").read_text(encoding="utf-8"))
            self._model.config.update({key: saved[key] for key in settings if key in saved})

    def predict(self, rows: Any, params: dict[str, Any] | None = None) -> list[str]:
        """Return each row's result as JSON. `rows` is a DataFrame, or a dict of lists."""
        texts = zip(*(map(str, rows[column]) for column in self._columns), strict=True)
        results = [self._function(self._model, self._tokenizer, *row) for row in texts]
        return [json.dumps(result, default=float) for result in results]


def _load_adapter(folder: Path, auto_class: Any, tokens: int = 0) -> Any:
    """Returns the base model with the adapter's layers in it, unmerged, computing in float32."""
    import peft
    import transformers

    adapter = peft.PeftConfig.from_pretrained(str(folder))
    base = adapter.base_model_name_or_path
    options: dict[str, Any] = {"revision": adapter.revision, **FLOAT32}
    if (folder / "config.json").exists():  # with the labels
        config = transformers.AutoConfig.from_pretrained(folder)
        keys = ("id2label", "label2id", "pad_token_id", "problem_type")
        options |= {key: getattr(config, key) for key in keys if hasattr(config, key)}
        options["ignore_mismatched_sizes"] = True
    model, report = auto_class.from_pretrained(base, output_loading_info=True, **options)
    if 2 * len(report["missing_keys"]) > len(list(model.parameters())):
        raise ValueError(
            f"transformers finds too few of the weights of {base}, as when a model was saved from "
            "inside torch.compile. Run `tunewell merge`, and log the merged model."
        )
    _compute_in_float32(model)
    if tokens and tokens > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(tokens)
    return peft.PeftModel.from_pretrained(model, str(folder)).get_base_model()


def _compute_in_float32(model: Any) -> None:
    """Cast a model to float32, since a quantized checkpoint loads in 16 bits regardless."""
    import torch

    for weight in model.parameters():
        if weight.element_size() == 2 and not hasattr(weight, "quant_state"):
            weight.data = weight.data.float()
    for layer in model.modules():
        if hasattr(layer, "compute_type_is_set"):  # one of bitsandbytes' 4-bit layers
            layer.compute_dtype = layer.weight.quant_state.dtype = torch.float32


def _load_pyfunc(path: str) -> Model:
    """Load the model. MLflow calls this function by its name."""
    return Model(Path(path))
