"""Goes into MLflow beside a model that its transformers flavour can't load. Needs no tunewell."""

from pathlib import Path
from typing import Any

MAX_NEW_TOKENS = 256


class Model:
    """`predict` takes texts, and gives vectors, labels with their scores, or continuations."""

    def __init__(self, folder: Path) -> None:
        self._sentences = self._classifier = None
        if (folder / "modules.json").exists():
            from sentence_transformers import SentenceTransformer

            self._sentences = SentenceTransformer(str(folder))
            return
        import transformers

        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        if not (folder / "adapter_config.json").exists():
            self._model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
            self._generation = self._model.generation_config
            return
        import peft

        if (folder / "config.json").exists():
            config = transformers.AutoConfig.from_pretrained(folder)
            keys = ("id2label", "label2id", "pad_token_id", "problem_type")
            model = peft.AutoPeftModelForSequenceClassification.from_pretrained(
                folder, **{key: getattr(config, key) for key in keys}
            )
            self._classifier = transformers.pipeline(
                "text-classification", model, tokenizer=self._tokenizer
            )
        else:
            writes = peft.PeftConfig.from_pretrained(folder).task_type == "CAUSAL_LM"
            auto = peft.AutoPeftModelForCausalLM if writes else peft.AutoPeftModelForSeq2SeqLM
            self._model = auto.from_pretrained(folder)
            self._generation = transformers.GenerationConfig.from_pretrained(folder)

    def predict(self, texts: Any, params: dict[str, Any] | None = None) -> Any:
        texts = texts.iloc[:, 0] if hasattr(texts, "columns") else texts
        texts = [texts] if isinstance(texts, str) else [str(text) for text in texts]
        if self._sentences is not None:
            return self._sentences.encode(texts)
        if self._classifier is not None:
            return self._classifier(texts, truncation=True)
        return [self._continuation(text) for text in texts]

    def _continuation(self, text: str) -> str:
        inputs = self._tokenizer(text, return_tensors="pt", return_token_type_ids=False)
        stops = self._generation.eos_token_id
        start = 0 if self._model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        room = (
            getattr(self._model.config, "max_position_embeddings", start + MAX_NEW_TOKENS) - start
        )
        most = max(1, min(MAX_NEW_TOKENS, room))
        tokens = self._model.generate(**inputs, eos_token_id=stops, max_new_tokens=most)
        return str(self._tokenizer.decode(tokens[0, start:], skip_special_tokens=True))


def _load_pyfunc(path: str) -> Model:
    return Model(Path(path))
