"""A model's files, read and written a tensor at a time under the loaded model's names.

The files may name or group weights differently: a mixture's experts, for one, are stored apart and
loaded as one tensor. transformers' own conversion rules translate, both ways.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from transformers import conversion_mapping, core_model_loading

from tunewell.files import write_json
from tunewell.models.weights import lazy, shards
from tunewell.models.weights.files import weight_files

INDEX = "model.safetensors.index.json"


class _Source(NamedTuple):
    """A stored tensor that goes into a conversion."""

    pattern: str  # the one among the rule's source patterns that it matched
    key: str  # its name in the files


class Stored(Mapping[str, Tensor]):
    """The weights in a folder, under `model`'s names. Each is read and converted when asked for."""

    def __init__(self, folder: Path, model: Any) -> None:
        """Also leaves on `model` the rules by which `write` restores the files' names."""
        self.files = shards.Tensors(weight_files(folder))
        self._model = model
        self._readers: dict[str, Callable[[], Tensor]] = {}
        rules = conversion_mapping.get_model_conversion_mapping(model)
        self._add_stored_weights(rules)
        self._add_tied_weights()
        model._weight_conversions = [rule for rule in rules if rule.was_used()]

    def _add_stored_weights(self, rules: list[Any]) -> None:
        renamings = [r for r in rules if isinstance(r, core_model_loading.WeightRenaming)]
        converters = [r for r in rules if isinstance(r, core_model_loading.WeightConverter)]
        expected = dict.fromkeys(self._model.state_dict(), True)
        conversions: dict[str, list[_Source]] = {}  # by the first weight that each one makes
        for key in sorted(self.files, key=core_model_loading.dot_natural_key):
            name, pattern = core_model_loading.rename_source_key(
                key, renamings, converters, self._model.base_model_prefix, expected
            )
            if name not in expected and key in expected:  # it was stored under the model's name
                name, pattern = key, None
            if name not in expected:
                continue
            if pattern is None:
                self._readers[name] = partial(self.files.__getitem__, key)
            else:
                conversions.setdefault(name, []).append(_Source(pattern, key))
        for first_name, sources in conversions.items():
            rule = next(r for r in converters if sources[0].pattern in r.source_patterns)
            for target in rule.target_patterns:
                name = first_name.replace(rule.target_patterns[0], target)
                self._readers[name] = partial(self._convert, rule, first_name, sources, name)

    def _add_tied_weights(self) -> None:
        """The files hold only one of two tied weights, and it may be either."""
        for first, second in self._model.all_tied_weights_keys.items():
            if first not in self._readers and second in self._readers:
                self._readers[first] = self._readers[second]
            elif second not in self._readers and first in self._readers:
                self._readers[second] = self._readers[first]

    def _convert(self, rule: Any, first_name: str, sources: list[_Source], name: str) -> Tensor:
        rule = copy.deepcopy(rule)  # it collects the tensors that it is given
        for source in sources:
            rule.add_tensor(first_name, source.key, source.pattern, self.files[source.key])
        result = rule.convert(first_name, model=self._model, config=self._model.config)[name]
        tensor: Tensor = result[0] if isinstance(result, list) else result
        return tensor

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def write(folder: Path, model: Any, names: list[str], read: Callable[[str], Tensor]) -> None:
    """Writes weights as `save_pretrained` does, with only a shard and a layer in memory.

    Args:
        folder: Where the files go.
        model: Gives the layers and the conversion rules. Its own weights are not read.
        names: The weights to write, in the model's order.
        read: Returns a weight's values by its name.
    """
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
    """A conversion may need several weights of a layer. One outside the layers stands alone."""
    prefixes = [f"{name}." for name in lazy.layers_of(model)]

    def layer_of(name: str) -> str:
        return next((prefix for prefix in prefixes if name.startswith(prefix)), name)

    return [list(group) for _, group in itertools.groupby(names, layer_of)]


def _index_shards(folder: Path, files: dict[Path, list[str]], total_bytes: int) -> None:
    """Gives the shards transformers' file names, and writes their index."""
    weight_map: dict[str, str] = {}
    for number, (file, names) in enumerate(files.items(), 1):
        file_name = f"model-{number:05}-of-{len(files):05}.safetensors"
        file.rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    write_json(folder / INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})
