"""A model's files, read and written a tensor at a time under the loaded model's names.

The files may name or group weights differently: a mixture's experts, for one, are stored apart and
loaded as one tensor. transformers' own conversion rules translate, both ways.
"""

import copy
import itertools
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import conversion_mapping, core_model_loading
from transformers.pytorch_utils import Conv1D

from tunewell.errors import Refused, first_line
from tunewell.files import write_json
from tunewell.models.weights import completeness, internals, lazy, quantization, shards
from tunewell.models.weights.named import LazyTensors
from tunewell.models.weights.plain import PlainTensors

INDEX = "model.safetensors.index.json"


class _Source(NamedTuple):
    """A stored tensor that goes into a conversion."""

    pattern: str  # the one among the rule's source patterns that it matched
    key: str  # its name in the files


class _Origin(NamedTuple):
    """Where one of the model's weights comes from."""

    keys: list[str]  # the names of the stored tensors that it is made of
    make: Callable[[Callable[[str], Tensor]], Tensor]  # given a function that reads them by key


def _take(key: str, read: Callable[[str], Tensor]) -> Tensor:
    return read(key)


class Stored(LazyTensors):
    """The weights in a folder, under `model`'s names.

    Each is read, dequantized and converted when it is asked for. Building this reads only the
    files' headers. It also leaves on `model` the rules by which `write` restores the files' names.

    Args:
        folder: Holds the weights and config.json.
        model: Gives the names and the shapes. It may lie on the meta device.
        name: What a refusal calls the checkpoint. By default it is the folder.
    """

    def __init__(self, folder: Path, model: Any, name: str | None = None) -> None:
        self.folder = folder
        self.name = name or str(folder)
        self._model = model
        self._expected: dict[str, Tensor] = model.state_dict(keep_vars=True)
        module_names = {part for weight in self._expected for part in weight.split(".")}
        self.files = PlainTensors(folder, module_names)
        self._origins: dict[str, _Origin] = {}
        rules = conversion_mapping.get_model_conversion_mapping(model)
        self._add_stored_weights(rules)
        self._require_readable_types()
        self._transpose_conv1d_weights()
        self._add_tied_weights()
        setattr(model, internals.CONVERSION_RULES, [rule for rule in rules if rule.was_used()])

    def _add_stored_weights(self, rules: list[Any]) -> None:
        """Record which stored tensors make each of the model's weights, and by which rule."""
        renamings = [r for r in rules if isinstance(r, core_model_loading.WeightRenaming)]
        converters = [r for r in rules if isinstance(r, core_model_loading.WeightConverter)]
        expected = self._expected
        prefix = self._model.base_model_prefix
        conversions: dict[str, list[_Source]] = {}  # by the first weight that each one makes
        for key in sorted(self.files, key=core_model_loading.dot_natural_key):
            name, pattern = core_model_loading.rename_source_key(
                key, renamings, converters, prefix, expected
            )
            if name not in expected and key in expected:  # it was stored under the model's name
                name = key
                pattern = None
            if name not in expected:
                continue
            if pattern is None:
                self._origins[name] = _Origin([key], partial(_take, key))
            else:
                conversions.setdefault(name, []).append(_Source(pattern, key))
        for first_name, sources in conversions.items():
            rule = next(r for r in converters if sources[0].pattern in r.source_patterns)
            keys = [source.key for source in sources]
            for target in rule.target_patterns:
                name = first_name.replace(rule.target_patterns[0], target)
                convert = partial(self._convert, rule, first_name, sources, name)
                self._origins[name] = _Origin(keys, convert)

    def _require_readable_types(self) -> None:
        """Refuse integer or FP8 tensors without scales, which would be misread as plain weights."""
        for name, weight in self._model.named_parameters():
            if name not in self._origins or not weight.is_floating_point():
                continue
            for key in self._origins[name].keys:
                if self.files.floats[key] is None:
                    raise Refused(
                        f"model: {self.name} holds {key} in a quantized type, but lacks its scales "
                        "or a quantization_config in config.json that says how to read them. "
                        f"{quantization.USE_THE_ORIGINAL}"
                    )

    def _add_tied_weights(self) -> None:
        """Have each tied weight that the files lack read the stored weight that it is tied to."""
        stored: dict[Tensor, _Origin] = {}
        for name, weight in self._expected.items():
            if name in self._origins:
                stored.setdefault(weight, self._origins[name])
        for name, weight in self._expected.items():
            if weight in stored:
                self._origins.setdefault(name, stored[weight])

    def _transpose_conv1d_weights(self) -> None:
        """Transpose GPT-2's 4-bit Conv1D weights, which bitsandbytes stores as linear layers."""
        for name in self.in_4_bits:
            if isinstance(self._model.get_submodule(name.rpartition(".")[0]), Conv1D):
                self.files.transpose(self._origins[name].keys[0])

    def _convert(
        self,
        rule: Any,
        first_name: str,
        sources: list[_Source],
        name: str,
        read: Callable[[str], Tensor],
    ) -> Tensor:
        rule = copy.deepcopy(rule)  # it collects the tensors that it is given
        for source in sources:
            rule.add_tensor(first_name, source.key, source.pattern, read(source.key))
        result = rule.convert(first_name, model=self._model, config=self._model.config)[name]
        tensor: Tensor = result[0] if isinstance(result, list) else result
        return tensor

    @property
    def in_4_bits(self) -> set[str]:
        """The names of the model's weights that bitsandbytes has quantized."""
        packed = self.files.in_4_bits
        return {name for name, origin in self._origins.items() if packed.intersection(origin.keys)}

    def missing(self) -> set[str]:
        """Return the names of the model's weights and buffers that the files lack."""
        return self._expected.keys() - self._origins.keys()

    def mismatched(self) -> list[completeness.Mismatch]:
        """Return the weights whose shapes in the files are not the model's. Reads no values."""

        def read_shape(key: str) -> Tensor:
            return torch.empty(self.files.shapes[key], device="meta")

        mismatches: list[completeness.Mismatch] = []
        for name, weight in self._expected.items():
            if name not in self._origins:
                continue
            try:
                shape = self._origins[name].make(read_shape).shape
            except (RuntimeError, ValueError, KeyError) as error:
                raise Refused(
                    f"model: {self.name} lacks a part of {name}, or its parts don't fit together "
                    f"({first_line(error)}). Copy it again."
                ) from None
            if shape != weight.shape:
                mismatches.append((name, tuple(shape), tuple(weight.shape)))
        return mismatches

    def require_complete(self) -> None:
        """Refuse files that lack any weight of the model, or hold one in another shape."""
        completeness.new_weights(
            self._model, self.name, self.files, self.missing(), self.mismatched()
        )

    def broken_ties(self) -> list[str]:
        """Name the weights that the config ties to another, but whose stored values differ.

        transformers leaves such a weight untied. FLAN-T5's output layer is one.
        """
        broken = []
        for name, tied_to in self._model.all_tied_weights_keys.items():
            are_both_stored = self._origins.get(name) is not self._origins.get(tied_to)
            if are_both_stored and not torch.equal(self[name], self[tied_to]):
                broken.append(name)
        return broken

    def __getitem__(self, name: str) -> Tensor:
        return self._origins[name].make(self.files.__getitem__)

    def _names(self) -> Collection[str]:
        return self._origins


def write(folder: Path, model: Any, names: list[str], read: Callable[[str], Tensor]) -> None:
    """Write weights as `save_pretrained` does, with only a shard and a layer in memory.

    Args:
        folder: Where the files go.
        model: Gives the layers and the conversion rules. Its own weights are not read.
        names: The weights to write, in the model's order.
        read: Returns a weight's values by its name.
    """
    internals.require_conversion_rules()
    total_bytes = 0

    def tensors() -> Iterator[tuple[str, Tensor]]:
        nonlocal total_bytes
        for group in _group_by_layer(model, names):
            layer = {name: read(name) for name in group}
            layer = core_model_loading.revert_weight_conversion(model, layer)
            for name in list(layer):
                tensor = layer.pop(name)
                total_bytes += tensor.nbytes
                # The parts of a split weight share their memory, which safetensors refuses.
                yield name, tensor if tensor._base is None else tensor.clone()
                del tensor

    files = shards.write(folder, "model", tensors())
    if len(files) > 1:
        _index_shards(folder, files, total_bytes)


def _group_by_layer(model: Any, names: list[str]) -> list[list[str]]:
    """Group consecutive weight names by layer, since a conversion may need several at once.

    A weight outside the layers forms a group of its own.
    """
    prefixes = [f"{name}." for name in lazy.layers_of(model)]

    def layer_of(name: str) -> str:
        return next((prefix for prefix in prefixes if name.startswith(prefix)), name)

    return [list(group) for _, group in itertools.groupby(names, layer_of)]


def _index_shards(folder: Path, files: dict[Path, list[str]], total_bytes: int) -> None:
    """Give the shards transformers' file names, and write their index."""
    weight_map: dict[str, str] = {}
    for number, (file, names) in enumerate(files.items(), 1):
        file_name = f"model-{number:05}-of-{len(files):05}.safetensors"
        file.rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    write_json(folder / INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})
