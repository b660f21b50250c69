"""An embedding model's pooling and later layers, in sentence-transformers' file layout."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from tunewell.errors import Refused
from tunewell.files import read_json, write_json
from tunewell.models.batch import Batch
from tunewell.models.loading.sentence_files import has_sentence_modules
from tunewell.models.loading.source import ModelSource
from tunewell.models.weights import shards
from tunewell.models.weights.files import leaves_folder, weight_files

# Each way of pooling, with its flag in the layout that every version of the library reads.
POOLINGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
SETTINGS = "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"


@dataclass
class Stage:
    """One module of sentence-transformers, with its config and the folder of its weights."""

    kind: str  # Dense or Normalize
    config: dict[str, Any]
    folder: Path


@dataclass
class SentenceModules:
    """The modules that follow the transformer in an embedding model, and its settings."""

    pooling: dict[str, Any]
    stages: list[Stage] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    max_length: int | None = None
    lower_case: bool = False

    @property
    def modes(self) -> list[str]:
        """The ways of pooling, whose results are concatenated."""
        flagged = [mode for mode, flag in POOLINGS.items() if self.pooling.get(flag)]
        modes = self.pooling.get("pooling_mode") or flagged or "mean"
        return [modes] if isinstance(modes, str) else list(modes)

    def prefixes(self) -> tuple[str, str]:
        """Return the prefixes for queries and for passages."""
        prompts = self.settings.get("prompts") or {}
        default = prompts.get(self.settings.get("default_prompt_name")) or ""
        query = prompts.get("query")
        passage = prompts.get("document") or prompts.get("passage") or prompts.get("corpus")
        return query or default, passage or default

    def set_prefixes(self, query: str, passage: str) -> None:
        """Record the prefixes so that each of sentence-transformers' methods applies them.

        `encode_query` and `encode_document` read the prompts "query" and "document" alone, and
        take a missing one to be empty. `encode` reads the default prompt.
        """
        prompts = self.settings.get("prompts") or {}
        if not (query or passage or any(prompts.values())):
            return
        synonyms = dict.fromkeys(sorted({"passage", "corpus"} & set(prompts)), passage)
        prompts = prompts | synonyms | {"query": query, "document": passage}
        default = self.settings.get("default_prompt_name")
        # A prefix that queries and passages shared stops being the default once they differ.
        has_parted = default == "query" and len(set(self.prefixes())) == 1 and query != passage
        if has_parted or not (query and passage):
            default = None
        elif (default or query == passage) and prompts.get(default) not in (query, passage):
            default = "query"
        self.settings |= {"prompts": prompts, "default_prompt_name": default}

    def write_settings(self, folder: Path) -> None:
        """Save the prompts, and name cosine as the similarity, since training has used it."""
        self.set_prefixes(*self.prefixes())
        write_json(folder / SETTINGS, self.settings | {"similarity_fn_name": "cosine"})


def pools_first_token(source: ModelSource) -> bool:
    """Tell whether a model was trained by sentence-transformers to pool its first token alone."""
    if not has_sentence_modules(source):
        return False
    modules = read_json(source.folder_with("modules.json") / "modules.json")
    path = next(module["path"] for module in modules if module["type"].endswith("Pooling"))
    if leaves_folder(Path(path)):
        return False
    source.fetch([f"{path}/*.json"])
    return SentenceModules(_optional(source.folder / path / "config.json")).modes == ["cls"]


def read(source: ModelSource, config: Any, tokenizer: Any) -> SentenceModules:
    """Read the modules that a model was saved with by sentence-transformers.

    A plain encoder gets mean pooling, and a plain language model the pooling of its last token.
    """
    if not has_sentence_modules(source):
        causal = any(name.endswith("ForCausalLM") for name in config.architectures or ())
        flag = POOLINGS["lasttoken" if causal else "mean"]
        width = {"word_embedding_dimension": config.get_text_config().hidden_size}
        return SentenceModules(width | {POOLINGS["mean"]: False} | {flag: True})
    owner = source if (source.folder / "modules.json").is_file() else source.root
    modules = read_json(owner.folder / "modules.json")
    if any(leaves_folder(Path(module["path"])) for module in modules[1:]):
        raise Refused(
            f"model: modules.json of {owner.name} names a folder outside it. Save it again."
        )
    owner.fetch([f"{m['path']}/{end}" for m in modules[1:] for end in ("*.json", "*.safetensors")])
    for module in modules[1:]:
        if module["type"].endswith("Dense") and not weight_files(owner.folder / module["path"]):
            owner.fetch([f"{module['path']}/pytorch_model.bin"])
    stages = []
    for module in modules[1:]:  # the first is the transformer
        folder, kind = owner.folder / module["path"], module["type"].rpartition(".")[2]
        stages.append(Stage(kind, _optional(folder / "config.json"), folder))
    transformer = _optional(owner.folder / TRANSFORMER)
    unsupported = [stage.kind for stage in stages[1:] if not _is_supported(stage)]
    if stages[0].kind != "Pooling":
        unsupported.append("first module after the transformer")
    if "message" in transformer.get("modality_config", ()):
        unsupported.append("chat template")
    if unsupported:
        raise Refused(
            f"model: tunewell can't keep the {unsupported[0]} of {source.name}. Choose a model "
            "made of a transformer, pooling, dense layers and normalisation."
        )
    stated = tokenizer.model_max_length if tokenizer.model_max_length < 10**9 else None
    return SentenceModules(
        read_json(stages[0].folder / "config.json"),
        stages[1:],
        _optional(owner.folder / SETTINGS),
        transformer.get("max_seq_length") or stated,
        bool(transformer.get("do_lower_case")),
    )


def write(folder: Path, modules: SentenceModules, weights: dict[str, Tensor]) -> None:
    """Save the modules as sentence-transformers does. `weights` are a `SentenceHead`'s."""
    stages = [Stage("Pooling", modules.pooling, folder), *modules.stages]
    kinds_by_path = {"": "Transformer"}
    for number, stage in enumerate(stages, 1):
        path = f"{number}_{stage.kind}"
        kinds_by_path[path] = stage.kind
        (folder / path).mkdir()
        write_json(folder / path / "config.json", stage.config)
        prefix = f"stages.{number - 2}."  # the head counts from after the pooling
        tensors = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
        if tensors:
            save_file(tensors, folder / path / "model.safetensors")
    listing = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(kinds_by_path.items())
    ]
    write_json(folder / "modules.json", listing)
    modules.write_settings(folder)
    write_json(
        folder / TRANSFORMER,
        {"max_seq_length": modules.max_length, "do_lower_case": modules.lower_case},
    )


def _optional(file: Path) -> dict[str, Any]:
    """Read a JSON file, or return an empty dict if there is no such file."""
    return dict(read_json(file)) if file.is_file() else {}


def _is_supported(stage: Stage) -> bool:
    """Return whether a module after the pooling is one that `SentenceHead` can run."""
    if stage.config.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        return False
    dense = stage.kind == "Dense" and _activation(stage.config) is not None
    return stage.kind == "Normalize" or (dense and bool(weight_files(stage.folder)))


def _activation(config: dict[str, Any]) -> Any:
    """Return a dense layer's activation class, or None unless it is one of torch's own.

    The name comes from a file, so nothing else may be imported by it.
    """
    package, _, name = config.get("activation_function", "torch.nn.Tanh").rpartition(".")
    known = name == "Identity" or name in nn.modules.activation.__all__
    return getattr(nn, name) if known and package.startswith("torch.nn") else None


class _Dense(nn.Module):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        sizes = stage.config["in_features"], stage.config["out_features"]
        self.linear = nn.Linear(*sizes, bias=stage.config.get("bias", True))
        self.activation_function = _activation(stage.config)()
        self.residual: nn.Module | None = None
        if stage.config.get("use_residual"):
            self.residual = nn.Identity() if len(set(sizes)) == 1 else nn.Linear(*sizes, bias=False)
        self.load_state_dict(dict(shards.Tensors(weight_files(stage.folder))))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.activation_function(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x.float(), dim=-1)


class SentenceHead(nn.Module):
    """Pools the tokens' hidden states, and passes the result through any further modules."""

    def __init__(self, modules: SentenceModules) -> None:
        super().__init__()
        self._modes = modules.modes
        self.stages = nn.Sequential(
            *(_Dense(stage) if stage.kind == "Dense" else _Normalize() for stage in modules.stages)
        )

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Turn [tokens, width] into [segments, width], from the tokens in the `pooling_mask`."""
        pooled = [_pool(mode, hidden.float(), batch) for mode in self._modes]
        vectors: Tensor = self.stages(torch.cat(pooled, -1))
        return vectors.float()

    def pool_padded(self, hidden: Tensor, mask: Tensor) -> Tensor:
        """Pool padded [rows, length, width] like `forward`, using only operators that ONNX has."""
        pooled = [_pool_padded(mode, hidden, mask) for mode in self._modes]
        vectors: Tensor = self.stages(torch.cat(pooled, -1))
        return vectors


def _pool_padded(mode: str, hidden: Tensor, mask: Tensor) -> Tensor:
    """Pool [rows, length, width] into [rows, width], over the tokens where `mask` is 1."""
    if mode == "max":
        return hidden.masked_fill(mask[..., None] == 0, -1e30).amax(1)
    weights = mask
    if mode == "cls":
        weights = mask * (mask.cumsum(1) == 1)
    elif mode == "lasttoken":
        weights = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    elif mode == "weightedmean":
        weights = mask * torch.ones_like(mask).cumsum(1)
    weights = weights.float()[..., None]
    divisor = weights.sum(1).clamp(min=1e-9)
    if mode == "mean_sqrt_len_tokens":
        divisor = divisor.sqrt()
    return (hidden * weights).sum(1) / divisor


def _pool(mode: str, hidden: Tensor, batch: Batch) -> Tensor:
    """Pool [tokens, width] into [segments, width], over the tokens in the `pooling_mask`."""
    segments = len(batch.lengths)
    mask = batch.field("pooling_mask")

    def sum_by_segment(values: Tensor) -> Tensor:
        zeros = values.new_zeros(segments, *values.shape[1:])
        return zeros.index_add(0, batch.segment_ids, values)

    if mode == "lasttoken":
        return hidden[batch.starts.roll(-1) - 1]
    if mode == "cls":  # the first token after a prefix that is not pooled
        return hidden[batch.starts + sum_by_segment(1 - mask)]
    if mode == "max":
        return batch.padded(hidden).masked_fill(batch.padded(mask)[..., None] == 0, -1e30).amax(1)
    weights = mask * (batch.positions + 1) if mode == "weightedmean" else mask
    weights = weights.float()[:, None]
    total = sum_by_segment(hidden * weights)
    divisor = sum_by_segment(weights).clamp(min=1e-9)
    return total / (divisor.sqrt() if mode == "mean_sqrt_len_tokens" else divisor)
