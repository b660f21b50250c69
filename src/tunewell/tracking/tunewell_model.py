"""Goes into MLflow beside a model that its transformers flavour can't load. Needs no tunewell."""

import base64
import io
import json
import os
from pathlib import Path
from typing import Any

MAX_NEW_TOKENS = 256


class Model:
    """`predict` takes texts, and gives vectors, labels with their scores, or continuations.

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

            self._sentence_model = SentenceTransformer(str(folder))
            return

        import transformers

        if not (folder / "tokenizer_config.json").exists():
            self._load_image_classifier(folder)
            return
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        if not (folder / "adapter_config.json").exists():
            self._model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
            self._generation = self._model.generation_config
        elif (folder / "config.json").exists():  # which an adapter has only for its labels
            self._load_classifier_adapter(folder)
        elif "ForMaskedLM" in (folder / "adapter_config.json").read_text(encoding="utf-8"):
            import peft

            model = peft.AutoPeftModel.from_pretrained(folder).merge_and_unload()
            self._finder = transformers.pipeline("fill-mask", model, tokenizer=self._tokenizer)
        else:
            self._load_generative_adapter(folder)

    def _load_image_classifier(self, folder: Path) -> None:
        import transformers

        if (folder / "adapter_config.json").exists():
            import peft

            config = transformers.AutoConfig.from_pretrained(folder)
            settings = {
                key: getattr(config, key) for key in ("id2label", "label2id", "problem_type")
            }
            adapted = peft.AutoPeftModel.from_pretrained(
                folder, ignore_mismatched_sizes=True, **settings
            )
            model = adapted.merge_and_unload()
        else:
            model = transformers.AutoModelForImageClassification.from_pretrained(folder)
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        self._image_classifier = transformers.pipeline(
            "image-classification", model, image_processor=processor
        )

    def _load_classifier_adapter(self, folder: Path) -> None:
        import peft
        import transformers

        config = transformers.AutoConfig.from_pretrained(folder)
        keys = ("id2label", "label2id", "pad_token_id", "problem_type")
        settings = {key: getattr(config, key) for key in keys}
        if config.architectures[0].endswith("ForTokenClassification"):
            tagger = peft.AutoPeftModelForTokenClassification.from_pretrained(folder, **settings)
            self._finder = transformers.pipeline(
                "token-classification",
                tagger.merge_and_unload(),
                tokenizer=self._tokenizer,
                aggregation_strategy="first",
            )
            return
        model = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, **settings)
        self._classifier = transformers.pipeline(
            "text-classification", model, tokenizer=self._tokenizer
        )

    def _load_generative_adapter(self, folder: Path) -> None:
        import peft
        import transformers

        if peft.PeftConfig.from_pretrained(folder).task_type != "SEQ_2_SEQ_LM":
            self._model = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
        else:
            self._model = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(folder)
        self._generation = transformers.GenerationConfig.from_pretrained(folder)
        self._model.get_base_model().generation_config = self._generation  # PEFT loads the base's

    def predict(self, texts: Any, params: dict[str, Any] | None = None) -> Any:
        """`texts` is a string, a list of them, or a DataFrame that has them in its first column."""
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


def _load_pyfunc(path: str) -> Model:
    """MLflow calls this by its name."""
    return Model(Path(path))
