"""A small model with random weights and a large model's code, for checking fast paths."""

import copy
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tunewell.data.examples import Example
from tunewell.job.schema import Lora
from tunewell.models import adapters, quantized
from tunewell.models.loading.model_loading import plain_attention
from tunewell.models.spec import ModelSpec

MAX_WEIGHTS = 10**9
KEPT_IDS = 256  # the lowest token ids keep their numbers, since some models' code names them
FEED_FORWARD_WIDTH = 128
# Patterns of config keys, and the largest value that a proxy model has for each.
LIMITS = {
    r"(\w+_)?intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|n_inner|d_ff": FEED_FORWARD_WIDTH,
    r"num_experts|num_local_experts|n_routed_experts": 2,
    r"n_group|topk_group|linear_num_key_heads": 1,
    r"linear_num_value_heads": 2,
}
# Every token goes to both experts, or rounding could send it to another in the fast path.
EXPERTS_PER_TOKEN = r"num_experts_per_tok|top_k_experts|moe_topk"


class ProxyModel:
    """Builds a small model with a large one's code, and renumbers the `examples` for it.

    Its vocabulary holds little more than the tokens of those examples.
    """

    def __init__(
        self, spec: ModelSpec, model: Any, lora: Lora | None, examples: list[Example]
    ) -> None:
        self._spec = spec
        self._lora = lora
        self._config = copy.deepcopy(adapters.core_of(model).config)
        vars(self._config).pop("quantization_config", None)
        self._quantized = quantized.is_quantized(model)
        self._adds_tokens = any(".trainable_tokens" in name for name, _ in model.named_parameters())
        special = [ids for _, _, ids in _token_ids(self._config)]
        used = np.concatenate([np.arange(KEPT_IDS), *special, *(e.tokens for e in examples)])
        self._ids = np.unique(used)
        self.examples = [replace(e, tokens=self._ids.searchsorted(e.tokens)) for e in examples]

    def builders(self) -> list[Callable[[], Any]]:
        """Return functions that each build a proxy model, the smallest first.

        The later one is for a model whose code fails at the smaller sizes.
        """
        return [lambda: self._build(_narrow), lambda: self._build(_shorten)]

    def _build(self, shrink: Callable[[Any], None]) -> Any:
        """Build a proxy with random weights, from a config that `shrink` has made smaller."""
        config = copy.deepcopy(self._config)
        text = config.get_text_config()
        for section, key, ids in _token_ids(config):
            renumbered = self._ids.searchsorted(ids).tolist()
            is_list = isinstance(getattr(section, key), list)
            setattr(section, key, renumbered if is_list else renumbered[0])
        _set(text, r"vocab_size(_per_layer_input)?", lambda _: len(self._ids))
        _set(text, EXPERTS_PER_TOKEN, lambda _: 2)
        for keys, limit in LIMITS.items():
            _set(text, keys, lambda size, limit=limit: min(size, limit))  # type: ignore[misc]
        for tower in _sections(config):
            if tower is not config and tower is not text:  # for images or sound, so it never runs
                _set(tower, r"(\w+_)?num_hidden_layers|depth", lambda _: 1)
        shrink(text)
        with torch.device("meta"):
            weights = self._from_config(copy.deepcopy(config)).num_parameters()
        if weights > MAX_WEIGHTS:
            raise ValueError(f"it would have {weights:,} weights")
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            proxy = self._from_config(config)
        _calm_attention(proxy)
        if self._quantized:
            quantized.convert(proxy)
        if not self._lora:
            return proxy
        added_ids = [int(self.examples[0].tokens[-1])] if self._adds_tokens else []
        return adapters.add(proxy, self._spec, self._lora, set(), 0, added_ids)

    def _from_config(self, config: Any) -> Any:
        return self._spec.auto_class.from_config(
            config,
            dtype=torch.float32,
            attn_implementation=plain_attention(config),
            trust_remote_code=self._spec.trust_remote_code,
        )


@torch.no_grad()
def _calm_attention(proxy: Any) -> None:
    """Scale down the queries of Gemma 3n and 4, which leave their attention scores unscaled.

    With random weights each token would attend to just one other, and layer after layer would blow
    rounding up until it looked like a leak.
    """
    for module in proxy.modules():
        if getattr(module, "scaling", 0) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.mul_(module.head_dim**-0.5)


def _narrow(config: Any) -> None:
    """Shrink a config to two attention heads of the usual width, and keep all its layers."""
    heads = config.num_attention_heads
    config.hidden_size = 2 * (config.hidden_size // heads)
    config.num_attention_heads = 2
    _set(config, r"num_(global_)?key_value_heads", lambda count: 2 if count == heads else 1)
    _set(config, r"pooler_hidden_size", lambda _: config.hidden_size)


def _shorten(config: Any) -> None:
    """Shrink a config to just enough layers for one of each kind, and keep its width."""
    layers = config.num_hidden_layers
    per_layer = {k: v for k, v in vars(config).items() if isinstance(v, list) and len(v) == layers}
    firsts = [values.index(value) for values in per_layer.values() for value in values]
    depth = min(layers, 1 + max(1, getattr(config, "first_k_dense_replace", 0), *firsts))
    config.num_hidden_layers = depth
    for key, values in per_layer.items():
        setattr(config, key, values[:depth])
    _set(config, r"num_kv_shared_layers", lambda _: 0)


def _set(config: Any, keys: str, change: Callable[[int], int]) -> None:
    """Apply `change` to each count, or list of counts, whose config key matches the pattern."""
    for key, value in list(vars(config).items()):
        if not value or not re.fullmatch(keys, key):
            continue
        if isinstance(value, list):
            setattr(config, key, [change(count) for count in value])
        else:
            setattr(config, key, change(value))


def _sections(config: Any) -> list[Any]:
    """Return a config and the configs nested in it, such as a vision tower's."""
    inner = (getattr(config, name, None) for name in config.sub_configs)
    return [config, *(section for section in inner if section is not None)]


def _token_ids(config: Any) -> Iterator[tuple[Any, str, list[int]]]:
    """Yield the section, the key and the ids of each special token that a config names."""
    for section in _sections(config):
        for key, value in list(vars(section).items()):
            ids = value if isinstance(value, list) else [value]
            is_id = re.fullmatch(r"\w+_token_(id|index)", key)
            if is_id and ids and all(isinstance(each, int) and each >= 0 for each in ids):
                yield section, key, ids
