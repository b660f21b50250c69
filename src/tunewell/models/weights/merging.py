"""An adapter's base model with the adapter added in fp32, worked out a layer at a time."""

import math
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from tunewell.errors import Refused, listed
from tunewell.files import read_json
from tunewell.models.libraries import import_peft
from tunewell.models.source import ModelSource
from tunewell.models.weights import lazy, shards
from tunewell.models.weights.stored import Stored

AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


class Merged(Mapping[str, Tensor]):
    """The merged weights by name. PEFT does each layer's sum, so its variants are covered."""

    def __init__(self, source: ModelSource, trust_remote_code: bool) -> None:
        peft = import_peft()
        self.source, self.trust_remote_code = source, trust_remote_code
        self.settings = read_json(source.folder / "adapter_config.json")
        _require_mergeable(source, self.settings)
        saved = shards.Tensors([source.weights() / "adapter_model.safetensors"])
        shapes = {_plain(key): shape for key, shape in saved.shapes.items()}
        self.config = transformers.AutoConfig.from_pretrained(
            source.folder_with("config.json"), trust_remote_code=trust_remote_code
        )
        self.auto_class = _auto_class(self.settings, self.config)
        self.base_rows = self.config.get_text_config().vocab_size
        self._fit_config(shapes)
        self.model = self.meta_model()
        self._stored = Stored(source.root.weights(), self.model)
        self.ties = dict(self.model.all_tied_weights_keys)
        every = list(self.model.state_dict())
        # PEFT loads what the adapter holds whole into weights that must be there.
        whole = {name for name in every if name in shapes}
        whole |= {self.ties[name] for name in whole if name in self.ties}
        missing = lazy.bind(self.model, self._stored, whole.__contains__) - whole
        self._names = [name for name in every if name not in missing]
        if lacking := sorted(name for name in missing if not _is_unused(name, self.settings)):
            raise Refused(
                f"Neither {source.name} nor its base model has {listed(lacking, 3)}. "
                "Save the adapter with those modules in modules_to_save."
            )
        with warnings.catch_warnings(action="ignore"):
            self.adapted = peft.PeftModel.from_pretrained(
                self.model, str(source.folder), torch_device="cpu"
            ).eval()
        self._last: tuple[Any, dict[str, Tensor]] = (None, {})

    def meta_model(self) -> Any:
        options = {"dtype": torch.float32, "trust_remote_code": self.trust_remote_code}
        return lazy.build(lambda: self.auto_class.from_config(self.config, **options))

    def _fit_config(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """The adapter may bring more tokens and other labels than its base has."""
        model, rows = self.meta_model(), [self.base_rows]
        for name, module in model.named_modules():
            if module is model.get_input_embeddings():
                rows += shapes.get(f"{name}.weight", ())[:1]
                rows += shapes.get(f"{name}.lora_embedding_A", ())[1:]
        trained = self.settings.get("trainable_token_indices") or []
        for ids in trained.values() if isinstance(trained, dict) else [trained]:
            rows += [index + 1 for index in ids]
        self.config.get_text_config().vocab_size = max(rows)
        heads = [s for n, s in shapes.items() if re.fullmatch(r"(classifier|score)\b.*weight", n)]
        if heads and (labels := min(shape[0] for shape in heads)) != self.config.num_labels:
            self.config.num_labels = labels

    @property
    def stored_dtype(self) -> torch.dtype:
        """That of the base model's largest tensor."""
        files = self._stored.files
        largest = max(files, key=lambda name: math.prod(files.shapes[name]))
        return files.floats[largest] or torch.float32

    def is_changed(self, name: str) -> bool:
        return self._wrapper(name)[0] is not None

    def base(self, name: str) -> Tensor | None:
        return self._stored.get(name)

    def _wrapper(self, name: str) -> tuple[Any, str]:
        """The module that PEFT has put around a weight, if any, and the weight's name within."""
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils.other import AuxiliaryTrainingWrapper

        module, parts = self.model, name.split(".")
        while len(parts) > 1:
            module = module.get_submodule(parts.pop(0))
            if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
                return module, ".".join(parts)
        return None, name

    def __getitem__(self, name: str) -> Tensor:
        wrapper, inner = self._wrapper(name)
        if wrapper is None:
            owner, _, leaf = name.rpartition(".")
            return lazy.read(getattr(self.model.get_submodule(owner), leaf))
        if self._last[0] is not wrapper:
            self._last = (None, {})  # frees the last layer before the next is read
            self._last = (wrapper, _merged(wrapper))
        return self._last[1][inner]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@torch.no_grad()
def _merged(wrapper: Any) -> dict[str, Tensor]:
    """PEFT merges into fresh fp32 copies, so that a tied partner stays as it is."""
    if "modules_to_save" in dict(wrapper.named_children()):
        return dict(wrapper.modules_to_save["default"].state_dict())
    layer = dict(wrapper.named_children()).get("token_adapter", wrapper)
    base = layer.get_base_layer()
    own = dict(base.named_parameters(recurse=False))
    try:
        for name, weight in own.items():
            values = lazy.read(weight).to(torch.float32, copy=True)
            setattr(base, name, nn.Parameter(values, requires_grad=False))
        while layer is not base:
            layer.merge()
            layer.merged_adapters.clear()
            layer = layer.base_layer
        return {name: lazy.read(t) for name, t in base.state_dict(keep_vars=True).items()}
    finally:
        for name, weight in own.items():
            setattr(base, name, weight)


def _plain(key: str) -> str:
    return re.sub(r"^base_model\.model\.|\.(base_layer|token_adapter)(?=\.)", "", key)


def _is_unused(name: str, settings: dict[str, Any]) -> bool:
    return "pooler" in name and settings.get("task_type") != "SEQ_CLS"


def _auto_class(settings: dict[str, Any], config: Any) -> Any:
    kind = settings.get("task_type")
    if kind == "FEATURE_EXTRACTION" and "t5" in config.model_type:
        return transformers.AutoModelForTextEncoding
    if kind in AUTO_CLASSES:
        return getattr(transformers, AUTO_CLASSES[kind])
    # Without a task, PEFT notes the model's class.
    name = (settings.get("auto_mapping") or {}).get("base_model_class")
    name = name or next(iter(config.architectures or ()), "")
    for auto in [*AUTO_CLASSES.values(), "AutoModelForMaskedLM", "AutoModelForImageTextToText"]:
        mapping = getattr(transformers, auto)._model_mapping
        if type(config) in mapping and getattr(mapping[type(config)], "__name__", "") == name:
            return getattr(transformers, auto)
    raise Refused("adapter_config.json has no task_type. Add one, such as CAUSAL_LM or SEQ_CLS.")


def _require_mergeable(source: ModelSource, settings: dict[str, Any]) -> None:
    start = str(settings.get("init_lora_weights"))
    if "num_virtual_tokens" in settings or settings.get("alora_invocation_tokens"):
        cause = "acts on the input, not on the weights, so it can't be merged. Load it with PEFT"
    elif start.startswith(("pissa", "olora", "corda", "loftq")):
        cause = (
            f"belongs to base weights that {start} has changed. Convert it to plain LoRA with "
            "PEFT's path_initial_model_for_weight_conversion"
        )
    elif "quantization_config" in read_json(source.root.folder / "config.json"):
        cause = "has a quantized base model. Name the original in its adapter_config.json"
    else:
        return
    raise Refused(f"The adapter {source.name} {cause}.")
