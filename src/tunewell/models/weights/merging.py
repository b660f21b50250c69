"""An adapter's base model with the adapter added in fp32, worked out a layer at a time."""

import math
import re
import warnings
from collections.abc import Collection
from typing import Any

import torch
import transformers
import xxhash
from torch import Tensor, nn

from tunewell.errors import Refused, listed
from tunewell.files import read_json
from tunewell.models.heads import Head, registry
from tunewell.models.loading.libraries import import_peft
from tunewell.models.loading.source import ModelSource
from tunewell.models.weights import completeness, lazy, quantization, shards
from tunewell.models.weights.named import LazyTensors
from tunewell.models.weights.plain import PlainTensors
from tunewell.models.weights.stored import Stored

_HEAD_WEIGHT = re.compile(r"(classifier|score)\b.*weight")


def load_adapter(model: Any, source: ModelSource, *, is_trainable: bool = False) -> Any:
    """Load a saved adapter onto the model, and return the PEFT model.

    Refuse an adapter whose weights don't match the model's layers exactly.
    """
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


def adapter_shapes(source: ModelSource) -> dict[str, tuple[int, ...]]:
    """Return the shapes of an adapter's tensors, by the names that its base model would use."""
    saved = shards.Tensors(source.weight_files())
    return {_base_model_name(key): shape for key, shape in saved.shapes.items()}


def require_in_adapter(source: ModelSource, model: Any, new: set[str]) -> None:
    """Refuse an adapter that doesn't bring the `new` weights, which its base model lacks."""
    head = registry.of_adapter(read_json(source.folder / "adapter_config.json")) or Head()
    brought = _with_tied(model, new.intersection(adapter_shapes(source)))
    needed = head.needed_in_adapter(new - brought)
    if needed:
        raise Refused(
            f"Neither {source.name} nor its base model has {listed(sorted(needed), 3)}. "
            "Save the adapter with those modules in modules_to_save."
        )


def _with_tied(model: Any, names: set[str]) -> set[str]:
    """Return these weights' names, and those of the weights that they are tied to."""
    ties = model.all_tied_weights_keys
    return names | {ties[name] for name in names if name in ties}


class Merged(LazyTensors):
    """Maps each name to the base model's weight with its adapter added, computed when read.

    PEFT does each layer's sum, so its variants of LoRA are covered.

    Args:
        source: A PEFT adapter, with its base model.
        trust_remote_code: Whether the base model's own code may be executed.
    """

    def __init__(self, source: ModelSource, trust_remote_code: bool) -> None:
        self.source = source
        self.trust_remote_code = trust_remote_code
        self.settings = read_json(source.folder / "adapter_config.json")
        _require_mergeable(source, self.settings)
        self.quantization = quantization.of_folder(source.root.folder, source.root.name)
        shapes = adapter_shapes(source)
        self.config = transformers.AutoConfig.from_pretrained(
            source.folder_with("config.json"), trust_remote_code=trust_remote_code
        )
        quantization.remove_from(self.config)
        self.auto_class = registry.auto_class_of_adapter(source, self.settings, self.config)
        head = registry.of_adapter(self.settings)
        self.has_tokenizer = head is None or head.has_tokenizer
        self.base_rows = self.config.get_text_config().vocab_size if self.has_tokenizer else 0
        self._fit_config(shapes)
        self.model = self.meta_model()
        self._stored = Stored(source.root.weights(), self.model, source.root.name)
        self._require_complete(shapes)
        lazy.untie(self.model, self._stored.broken_ties())
        self.ties = dict(self.model.all_tied_weights_keys)
        self._weight_names = self._bind_weights(shapes)
        self.adapted = load_adapter(self.model, source).eval()
        # The layer that was merged last, since its weight and its bias are read in turn.
        self._cached_wrapper: Any = None
        self._cached_weights: dict[str, Tensor] = {}

    def meta_model(self) -> Any:
        """Build the base model without any weights in memory."""
        options = {"dtype": torch.float32, "trust_remote_code": self.trust_remote_code}
        return lazy.build(lambda: self.auto_class.from_config(self.config, **options))

    def _require_complete(self, in_adapter: dict[str, tuple[int, ...]]) -> None:
        """Refuse a weight that neither the base model nor the adapter holds in the right shape."""
        stored = self._stored
        rows = self.config.get_text_config().vocab_size if self.has_tokenizer else 0
        mismatched = [
            (name, stored_shape, shape)
            for name, stored_shape, shape in stored.mismatched()
            if name not in in_adapter
            and (stored_shape, shape) != ((self.base_rows, *shape[1:]), (rows, *shape[1:]))
        ]
        may_be_new = set(in_adapter)
        if self.auto_class is not transformers.AutoModel:
            may_be_new |= completeness.head_weights(self.model)
        new = completeness.new_weights(
            self.model, stored.name, stored.files, stored.missing(), mismatched, may_be_new
        )
        require_in_adapter(self.source, self.model, new)

    def _bind_weights(self, in_adapter: dict[str, tuple[int, ...]]) -> list[str]:
        """Connect the model's placeholder weights to the base model's files.

        Return the names of the merged model's tensors, without any pooler that was never saved.
        """
        names = list(self.model.state_dict())
        # Weights that the adapter holds in full must be in memory, for PEFT to load into them.
        replaced = _with_tied(self.model, in_adapter.keys() & names)
        missing = lazy.bind(self.model, self._stored, lambda name: name in replaced)
        # Whatever else is missing has a fixed value, such as a position table or a bias of zero.
        unused = {name for name in missing - replaced if "pooler" in name}
        return [name for name in names if name not in unused]

    def _fit_config(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Resize the config, since the adapter may bring more tokens and other labels."""
        # Of a head's layers, the one with the fewest rows gives the labels.
        head_rows = [shape[0] for name, shape in shapes.items() if _HEAD_WEIGHT.fullmatch(name)]
        if head_rows and min(head_rows) != self.config.num_labels:
            self.config.num_labels = min(head_rows)
        if not self.has_tokenizer:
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

    def broken_ties(self) -> list[str]:
        """Return the tied weights that differ from their partners once the adapter is added."""

        def digest(name: str) -> str:  # so that only one of two tables is in memory at a time
            return xxhash.xxh3_128_hexdigest(self[name].float().contiguous().numpy().data)

        return [
            name
            for name, tied_to in self.ties.items()
            if (self.is_changed(name) or self.is_changed(tied_to))
            and digest(name) != digest(tied_to)
        ]

    def is_changed(self, name: str) -> bool:
        """Return whether the adapter changes this weight."""
        wrapper, _ = self._wrapper(name)
        return wrapper is not None

    @property
    def base_files(self) -> PlainTensors:
        """The tensors in the base model's folder, under the names that they have there."""
        return self._stored.files

    def base(self, name: str) -> Tensor | None:
        """Return the weight as it is in the base model's files, if it is there."""
        return self._stored.get(name)

    def _wrapper(self, name: str) -> tuple[Any, str]:
        """Return the PEFT wrapper around a weight, or None, and the weight's name within it."""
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

    def _names(self) -> Collection[str]:
        return self._weight_names


@torch.no_grad()
def _merge_layer(wrapper: Any) -> dict[str, Tensor]:
    """Return one layer's weights with the adapter added.

    The sum goes into fp32 copies, so that a weight which is tied to this one stays unchanged.
    """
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
    """Strip what PEFT has added to a weight's name."""
    return re.sub(r"^base_model\.model\.|\.(base_layer|token_adapter)(?=\.)", "", key)


def _require_mergeable(source: ModelSource, settings: dict[str, Any]) -> None:
    """Refuse an adapter that is not a plain update of its base model's stored weights."""
    init = str(settings.get("init_lora_weights"))
    if "num_virtual_tokens" in settings or settings.get("alora_invocation_tokens"):
        cause = "acts on the input, not on the weights, so it can't be merged. Load it with PEFT"
    elif init.startswith(("pissa", "olora", "corda", "loftq")):
        cause = (
            f"belongs to base weights that {init} has changed. Convert it to plain LoRA with "
            "PEFT's path_initial_model_for_weight_conversion"
        )
    else:
        return
    raise Refused(f"The adapter {source.name} {cause}.")
