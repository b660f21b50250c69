"""A model's files, read and written a tensor at a time under the loaded model's names.

Files may name or group weights otherwise than the model does. transformers' own rules translate.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import conversion_mapping, core_model_loading

from tunewell.files import read_json, write_json
from tunewell.models.weights import lazy, shards

INDEX = "model.safetensors.index.json"


class Stored(Mapping[str, Tensor]):
    def __init__(self, folder: Path, model: Any) -> None:
        """Leaves on `model` the rules by which `write` gives the same names again."""
        self.files, self._model = tensors_in(folder), model
        self._readers: dict[str, Callable[[], Tensor]] = {}
        rules = conversion_mapping.get_model_conversion_mapping(model)
        renamings, converters = (
            [rule for rule in rules if isinstance(rule, getattr(core_model_loading, kind))]
            for kind in ("WeightRenaming", "WeightConverter")
        )
        expected, prefix = dict.fromkeys(model.state_dict(), True), model.base_model_prefix
        groups: dict[str, list[tuple[str, str]]] = {}
        for key in sorted(self.files, key=core_model_loading.dot_natural_key):
            name, pattern = core_model_loading.rename_source_key(
                key, renamings, converters, prefix, expected
            )
            if name not in expected and key in expected:
                name, pattern = key, None
            if name in expected and pattern is None:
                self._readers[name] = partial(self.files.__getitem__, key)
            elif name in expected:
                groups.setdefault(name, []).append((pattern, key))
        for first, sources in groups.items():
            rule = next(rule for rule in converters if sources[0][0] in rule.source_patterns)
            for target in rule.target_patterns:
                name = first.replace(rule.target_patterns[0], target)
                self._readers[name] = partial(self._converted, rule, first, sources, name)
        for pair in model.all_tied_weights_keys.items():
            for name, partner in (pair, pair[::-1]):
                if name not in self._readers and partner in self._readers:
                    self._readers[name] = self._readers[partner]
        model._weight_conversions = [rule for rule in rules if rule.was_used()]

    def _converted(
        self, rule: Any, first: str, sources: list[tuple[str, str]], name: str
    ) -> Tensor:
        rule = copy.deepcopy(rule)
        for pattern, key in sources:
            rule.add_tensor(first, key, pattern, self.files[key])
        found = rule.convert(first, model=self._model, config=self._model.config)[name]
        tensor: Tensor = found[0] if isinstance(found, list) else found
        return tensor

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def tensors_in(folder: Path) -> shards.Tensors:
    if (folder / "model.safetensors").is_file():
        return shards.Tensors([folder / "model.safetensors"])
    names = set(read_json(folder / INDEX)["weight_map"].values())
    return shards.Tensors(folder / name for name in sorted(names))


def write(folder: Path, model: Any, names: list[str], read: Callable[[str], Tensor]) -> None:
    """The named weights as `save_pretrained` writes them, with a shard and a layer in memory."""
    layers = [f"{name}." for name in lazy.layers_of(model)]
    total = 0

    def tensors() -> Iterator[tuple[str, Tensor]]:
        nonlocal total
        grouped = itertools.groupby(names, lambda n: next(filter(n.startswith, layers), n))
        for _, group in grouped:
            layer = {name: read(name) for name in group}
            layer = core_model_loading.revert_weight_conversion(model, layer)
            while layer:
                name = next(iter(layer))
                total += layer[name].nbytes
                tensor = layer.pop(name)
                # The parts of a split weight share their memory, which safetensors refuses.
                yield name, tensor if tensor._base is None else tensor.clone()
                del tensor

    files = shards.write(folder, "model", tensors())
    if len(files) > 1:
        places: dict[str, str] = {}
        for number, (file, inside) in enumerate(files.items(), 1):
            final = file.rename(folder / f"model-{number:05}-of-{len(files):05}.safetensors")
            places |= dict.fromkeys(inside, final.name)
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})
