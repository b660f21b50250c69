"""A checkpoint's tensors as they were before it was quantized or saved from a wrapped model."""

import json
import math
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from tunewell.errors import Refused
from tunewell.files import read_json
from tunewell.models.loading.libraries import import_bitsandbytes
from tunewell.models.weights import quantization, shards
from tunewell.models.weights.files import weight_files
from tunewell.models.weights.named import LazyTensors

# What torch.compile, DataParallel and DDP, FSDP, and activation checkpointing add to the names.
WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# The ending of an FP8 weight's scales, and the ending that the weight has in its place.
FP8_SCALES = {"_scale_inv": "", ".scale": ".weight", ".qscale_weight": ".weight"}
BNB_STATE = ".quant_state.bitsandbytes__"
BNB_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


class PlainTensors(LazyTensors):
    """The tensors in a model's folder, each dequantized when it is asked for.

    A quantized weight and its scales appear as one tensor. The names are those in the files,
    without the parts that a wrapper such as `torch.compile` has added.

    Args:
        folder: Holds the weights and config.json.
        module_names: The model's own names for its modules, which are never taken for wrappers.

    Attributes:
        shapes: The shape of each tensor, once it is dequantized.
        floats: The floating-point type of each tensor, or None if it has another kind of type.
            For a quantized one it is the type that the config gives for the model.
        in_4_bits: The names of the tensors that bitsandbytes has quantized.
    """

    def __init__(self, folder: Path, module_names: Collection[str] = ()) -> None:
        self.quantization = quantization.of_folder(folder)
        self._files = shards.Tensors(weight_files(folder))
        self._keys = _unwrapped_names(folder, self._files, WRAPPERS.difference(module_names))
        self.shapes = {name: self._files.shapes[key] for name, key in self._keys.items()}
        self.floats = {name: self._files.floats[key] for name, key in self._keys.items()}
        self.in_4_bits: set[str] = set()
        self._dequantizers: dict[str, Callable[[], Tensor]] = {}

        if self.quantization.method == "fp8":
            self._find_fp8_weights()
        elif self.quantization.method == "mxfp4":
            self._find_mxfp4_weights()
        elif self.quantization.is_4bit:
            self._find_4bit_weights()
        if self._dequantizers:
            self.floats |= dict.fromkeys(self._dequantizers, _model_dtype(folder))

    @property
    def has_wrappers(self) -> bool:
        """Whether a wrapper such as `torch.compile` or DDP has added parts to the stored names.

        transformers finds no weights under such names.
        """
        return any(name != key for name, key in self._keys.items())

    @property
    def is_as_stored(self) -> bool:
        """Whether another program can read the folder as an ordinary, unquantized checkpoint."""
        return self.quantization.method == "none" and not self.has_wrappers

    def packed(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return a 4-bit checkpoint's tensors still quantized, with the scales as separate ones.

        Unquantized weights are cast to `dtype`, which transformers doesn't do for such a
        checkpoint.
        """
        tensors = {name: self._read(name) for name in self._keys}
        for name in self.shapes.keys() - self.in_4_bits:
            if name.endswith("weight") and self.floats[name]:
                tensors[name] = tensors[name].to(dtype)
        return tensors

    def transpose(self, name: str) -> None:
        """Mark a quantized matrix to be transposed whenever it is dequantized."""
        dequantize = self._dequantizers[name]
        self._dequantizers[name] = lambda: dequantize().t().contiguous()
        self.shapes[name] = self.shapes[name][::-1]

    def _read(self, name: str) -> Tensor:
        return self._files[self._keys[name]]

    def _replace(self, parts: list[str], name: str, shape: tuple[int, ...]) -> None:
        """List one dequantized weight of this name and shape in place of its stored `parts`."""
        for part in parts:
            del self.shapes[part]
            del self.floats[part]
        self.shapes[name] = shape

    def _find_fp8_weights(self) -> None:
        for scales in self._keys:
            if "activation_scale" in scales:  # only an FP8 matmul has a use for it
                del self.shapes[scales]
                continue
            for ending, weight_ending in FP8_SCALES.items():
                name = scales.removesuffix(ending) + weight_ending
                if not scales.endswith(ending) or len(self.shapes.get(name, ())) < 2:
                    continue
                *outer, columns = self.shapes[name]
                if self._files.dtypes[self._keys[name]] == "I8":  # two FP4 values in each byte
                    columns *= 2
                self._replace([scales], name, (*outer, columns))
                self._dequantizers[name] = partial(self._dequantize_fp8, name, scales)

    def _dequantize_fp8(self, name: str, scales_name: str) -> Tensor:
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        weight = self._read(name)
        scales = self._read(scales_name)
        if scales.is_floating_point():  # the product is rounded to the scales' type
            scales = scales.float()
        rows, columns = self.shapes[name][-2:]
        # transformers infers the block size by dividing the weight evenly among the scales. So a
        # weight whose last blocks are cut short is first padded to whole blocks.
        height, width = self.quantization.settings.get("weight_block_size") or (rows, columns)
        grid = (math.ceil(rows / height), math.ceil(columns / width))
        if scales.shape[-2:] == grid and weight.is_floating_point():
            weight = F.pad(weight.float(), (0, -columns % width, 0, -rows % height))
        parts = {"weight": weight, "weight_scale_inv": scales}
        values: Tensor = Fp8Dequantize(None).convert(parts)["weight"]
        return values[..., :rows, :columns].contiguous()

    def _find_mxfp4_weights(self) -> None:
        for blocks in self._keys:
            name = blocks.removesuffix("_blocks")
            if name == blocks or f"{name}_scales" not in self._keys:
                continue
            experts, outputs, groups, group_bytes = self.shapes[blocks]
            shape = (experts, groups * group_bytes * 2, outputs)
            self._replace([blocks, f"{name}_scales"], name, shape)
            self._dequantizers[name] = partial(self._dequantize_mxfp4, name)

    def _dequantize_mxfp4(self, name: str) -> Tensor:
        """Return the experts in bf16, which holds every MXFP4 value exactly."""
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        blocks = self._read(f"{name}_blocks")
        scales = self._read(f"{name}_scales")
        return convert_moe_packed_tensors(blocks, scales, dtype=torch.bfloat16)

    def _find_4bit_weights(self) -> None:
        for state in self._keys:
            name, is_state, _ = state.partition(BNB_STATE)
            if not is_state or name not in self._keys:
                continue
            parts = [state, *(f"{name}.{p}" for p in BNB_PARTS if f"{name}.{p}" in self._keys)]
            description = json.loads(bytes(self._read(state).tolist()))
            self._replace(parts, name, tuple(description["shape"]))
            self._dequantizers[name] = partial(self._dequantize_4bit, name, parts)
            self.in_4_bits.add(name)

    def _dequantize_4bit(self, name: str, parts: list[str]) -> Tensor:
        functional = import_bitsandbytes("A model that is stored in 4 bits").functional
        stored_state = {part.removeprefix(f"{name}."): self._read(part) for part in parts}
        state = functional.QuantState.from_dict(stored_state, torch.device("cpu"))
        state.dtype = torch.float32
        values: Tensor = functional.dequantize_4bit(self._read(name), state)
        return values

    def __getitem__(self, name: str) -> Tensor:
        if name in self._dequantizers:
            return self._dequantizers[name]()
        return self._read(name)

    def _names(self) -> Collection[str]:
        return self.shapes


def _unwrapped_names(folder: Path, keys: Collection[str], wrappers: set[str]) -> dict[str, str]:
    """Map each name without the wrappers' parts to the key that the files have for it."""
    names: dict[str, str] = {}
    for key in keys:
        name = ".".join(part for part in key.split(".") if part not in wrappers)
        if name in names:
            raise Refused(
                f"model: {folder} holds both {names[name]} and {key}, which name the same weight. "
                "Save the model again with save_pretrained."
            )
        names[name] = key
    return names


def _model_dtype(folder: Path) -> torch.dtype:
    config = read_json(folder / "config.json")
    name = config.get("dtype") or config.get("torch_dtype")
    return {"float32": torch.float32, "float16": torch.float16}.get(name, torch.bfloat16)
