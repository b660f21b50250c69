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
from tunewell.models.heads import AUTO_CLASSES, auto_class, fits_whole_model, task_type_of
from tunewell.models.libraries import import_peft
from tunewell.models.source import ModelSource
from tunewell.models.weights import lazy, shards
from tunewell.models.weights.stored import Stored

_HEAD_WEIGHT = re.compile(r"(classifier|score)\b.*weight")


def load_adapter(model: Any, source: ModelSource, *, is_trainable: bool = False) -> Any:
    """Returns the model under the source's adapter, all of whose weights must find their layers."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return import_peft().PeftModel.from_pretrained(
                model,
                str(source.weights()),
                is_trainable=is_trainable,
                torch_device="cpu",
                strict_adapter_check="error",
            )
    except RuntimeError as error:
        kinds = re.findall(r"(missing|unexpected) adapter keys: \['(.*?)'", str(error))
        if not kinds:
            raise
        faults = [
            f"{'it lacks' if kind == 'missing' else 'no layer takes'} {key}" for kind, key in kinds
        ]
        raise Refused(
            f"The adapter {source.name} doesn't match the layers of {source.root.name}: "
            f"{', and '.join(faults)}. Check its base model, or save it again with PEFT from the "
            "unwrapped model."
        ) from None


class Merged(Mapping[str, Tensor]):
    """The merged weights by name, each computed as it is read.

    PEFT does each layer's sum, so its variants of LoRA are covered.

    Args:
        source: A PEFT adapter, with its base model.
        trust_remote_code: Whether the base model's own code may be executed.
    """

    def __init__(self, source: ModelSource, trust_remote_code: bool) -> None:
        self.source, self.trust_remote_code = source, trust_remote_code
        self.settings = read_json(source.folder / "adapter_config.json")
        _require_mergeable(source, self.settings)
        saved = shards.Tensors(source.weight_files())
        shapes = {_base_model_name(key): shape for key, shape in saved.shapes.items()}
        self.config = transformers.AutoConfig.from_pretrained(
            source.folder_with("config.json"), trust_remote_code=trust_remote_code
        )
        self.auto_class = _auto_class(source, self.settings, self.config)
        self.reads_text = task_type_of(self.settings) != "IMAGE_CLS"
        self.base_rows = self.config.get_text_config().vocab_size if self.reads_text else 0
        self._fit_config(shapes)
        self.model = self.meta_model()
        self._stored = Stored(source.root.weights(), self.model)
        self.ties = dict(self.model.all_tied_weights_keys)
        self._names = self._bind_weights(shapes)
        self.adapted = load_adapter(self.model, source).eval()
        # The layer that was merged last, since its weight and its bias are read in turn.
        self._cached_wrapper: Any = None
        self._cached_weights: dict[str, Tensor] = {}

    def meta_model(self) -> Any:
        """Builds the base model without any weights in memory."""
        options = {"dtype": torch.float32, "trust_remote_code": self.trust_remote_code}
        return lazy.build(lambda: self.auto_class.from_config(self.config, **options))

    def _bind_weights(self, adapter_shapes: dict[str, tuple[int, ...]]) -> list[str]:
        """Points the model's lazy weights at the base's files. Returns the names that exist."""
        names = list(self.model.state_dict())
        # Weights that the adapter holds in full must be in memory, for PEFT to load into them.
        replaced = {name for name in names if name in adapter_shapes}
        replaced |= {self.ties[name] for name in replaced if name in self.ties}
        missing = lazy.bind(self.model, self._stored, lambda name: name in replaced) - replaced
        if task_type_of(self.settings) == "MASKED_LM":  # a new head's output bias stays at zero
            missing = {name for name in missing if not name.endswith(".bias")}
        needed = sorted(name for name in missing if not _is_unused(name, self.settings))
        if needed:
            raise Refused(
                f"Neither {self.source.name} nor its base model has {listed(needed, 3)}. "
                "Save the adapter with those modules in modules_to_save."
            )
        return [name for name in names if name not in missing]

    def _fit_config(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Resizes the config, since the adapter may bring more tokens and other labels."""
        # Of a head's layers, the one with the fewest rows gives the labels.
        head_rows = [shape[0] for name, shape in shapes.items() if _HEAD_WEIGHT.fullmatch(name)]
        if head_rows and min(head_rows) != self.config.num_labels:
            self.config.num_labels = min(head_rows)
        if not self.reads_text:
            return
        model = self.meta_model()
        vocab_sizes = [self.base_rows]
        for name, module in model.named_modules():
            if module is model.get_input_embeddings():
                if f"{name}.weight" in shapes:  # [vocabulary, hidden]
                    vocab_sizes.append(shapes[f"{name}.weight"][0])
                if f"{name}.lora_embedding_A" in shapes:  # [rank, vocabulary]
                    vocab_sizes.append(shapes[f"{name}.lora_embedding_A"][1])
        token_ids = self.settings.get("trainable_token_indices") or []
        if isinstance(token_ids, dict):  # a list for each module
            token_ids = [index for indices in token_ids.values() for index in indices]
        vocab_sizes += [index + 1 for index in token_ids]
        self.config.get_text_config().vocab_size = max(vocab_sizes)

    @property
    def stored_dtype(self) -> torch.dtype:
        """The dtype of the largest tensor in the base model's files."""
        files = self._stored.files
        largest = max(files, key=lambda name: math.prod(files.shapes[name]))
        return files.floats[largest] or torch.float32

    def is_changed(self, name: str) -> bool:
        """Whether the adapter changes this weight."""
        wrapper, _ = self._wrapper(name)
        return wrapper is not None

    def base(self, name: str) -> Tensor | None:
        """Returns the weight as it is in the base model's files, if it is there."""
        return self._stored.get(name)

    def _wrapper(self, name: str) -> tuple[Any, str]:
        """The module that PEFT has put around a weight, if any, and the weight's name within."""
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils.other import AuxiliaryTrainingWrapper

        module = self.model
        parts = name.split(".")
        while len(parts) > 1:
            module = module.get_submodule(parts.pop(0))
            if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
                return module, ".".join(parts)
        return None, name

    def __getitem__(self, name: str) -> Tensor:
        wrapper, inner_name = self._wrapper(name)
        if wrapper is None:
            owner, _, leaf = name.rpartition(".")
            return lazy.read(getattr(self.model.get_submodule(owner), leaf))
        if self._cached_wrapper is not wrapper:
            self._cached_wrapper = None
            self._cached_weights = {}  # frees the last layer before the next is read
            self._cached_weights = _merge_layer(wrapper)
            self._cached_wrapper = wrapper
        return self._cached_weights[inner_name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@torch.no_grad()
def _merge_layer(wrapper: Any) -> dict[str, Tensor]:
    """Returns one layer's merged weights. It merges into fp32 copies, to spare a tied weight."""
    if "modules_to_save" in dict(wrapper.named_children()):
        return dict(wrapper.modules_to_save["default"].state_dict())
    layer = dict(wrapper.named_children()).get("token_adapter", wrapper)
    base = layer.get_base_layer()
    originals = dict(base.named_parameters(recurse=False))
    try:
        for name, weight in originals.items():
            values = lazy.read(weight).to(torch.float32, copy=True)
            setattr(base, name, nn.Parameter(values, requires_grad=False))
        while layer is not base:  # adapters may be nested
            layer.merge()
            layer.merged_adapters.clear()
            layer = layer.base_layer
        tensors = base.state_dict(keep_vars=True)
        return {name: lazy.read(tensor) for name, tensor in tensors.items()}
    finally:
        for name, weight in originals.items():
            setattr(base, name, weight)


def _base_model_name(key: str) -> str:
    """Strips what PEFT has added to a weight's name."""
    return re.sub(r"^base_model\.model\.|\.(base_layer|token_adapter)(?=\.)", "", key)


def _is_unused(name: str, settings: dict[str, Any]) -> bool:
    return "pooler" in name and settings.get("task_type") != "SEQ_CLS"


def _auto_class(source: ModelSource, settings: dict[str, Any], config: Any) -> Any:
    kind = settings.get("task_type")
    if kind in AUTO_CLASSES:
        return auto_class(kind, config, whole=fits_whole_model(source, config))
    # Without a task, PEFT notes the model's class.
    name = (settings.get("auto_mapping") or {}).get("base_model_class")
    name = name or next(iter(config.architectures or ()), "")
    for auto in [*AUTO_CLASSES.values(), "AutoModelForImageTextToText"]:
        mapping = getattr(transformers, auto)._model_mapping
        if type(config) in mapping and getattr(mapping[type(config)], "__name__", "") == name:
            return getattr(transformers, auto)
    raise Refused("adapter_config.json has no task_type. Add one, such as CAUSAL_LM or SEQ_CLS.")


def _require_mergeable(source: ModelSource, settings: dict[str, Any]) -> None:
    """Refuses an adapter that is not a plain update of its base model's stored weights."""
    init = str(settings.get("init_lora_weights"))
    if "num_virtual_tokens" in settings or settings.get("alora_invocation_tokens"):
        cause = "acts on the input, not on the weights, so it can't be merged. Load it with PEFT"
    elif init.startswith(("pissa", "olora", "corda", "loftq")):
        cause = (
            f"belongs to base weights that {init} has changed. Convert it to plain LoRA with "
            "PEFT's path_initial_model_for_weight_conversion"
        )
    elif "quantization_config" in read_json(source.root.folder / "config.json"):
        cause = "has a quantized base model. Name the original in its adapter_config.json"
    else:
        return
    raise Refused(f"The adapter {source.name} {cause}.")
