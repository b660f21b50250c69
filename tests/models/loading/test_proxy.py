"""The self-check of a large model, which runs on a small proxy."""

from types import SimpleNamespace

import pytest
import torch
import transformers

import networks
import tiny
import tunewell
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.hardware.cpu.matmul import Backends
from tunewell.models.fast import check
from tunewell.models.fast.attention import dispatch
from tunewell.models.loading import assembly, proxy
from tunewell.models.network import ProbeBatch

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
# At their published widths, which are transformers' defaults where none is given. Then whether
# the model can be packed.
PUBLISHED = {
    "llama": ({"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64,
               "num_key_value_heads": 8, "vocab_size": 128256, "num_hidden_layers": 8}, True),
    "qwen3_next": ({"num_hidden_layers": 4, "layer_types": [LINEAR] * 3 + [FULL]}, False),
    "qwen3_moe": ({"num_hidden_layers": 4}, True),
    "deepseek_v3": ({"num_hidden_layers": 5}, True),
    "gemma3n_text": ({}, True),
    "gemma4_text": ({"num_hidden_layers": 30, "num_kv_shared_layers": 18}, True),
    "gemma3": ({"text_config": {"num_hidden_layers": 6}}, True),
}  # fmt: skip


def examine(kind, settings, *keys):
    """Without the model's weights, which the proxy doesn't need."""
    transformers.AutoConfig.for_model(kind, **settings).save_pretrained("large")
    tiny.tokenizer().save_pretrained("large")
    ready = tiny.prepared("large", tiny.exchanges(3), *keys)
    probe_batch = ProbeBatch(
        ready.task.head.probe_for(ready.task.job), check.shorten(tiny.examples(ready))
    )
    network = SimpleNamespace(model=ready.spec.meta_model, probe_batch=probe_batch)
    compute_plan = ComputePlan("cpu", 1, "fp32", 1024, False, Backends())
    return assembly._check_proxy(ready.spec, network, ready.job.lora, compute_plan).verdict


@pytest.fixture
def proxy_weights(monkeypatch):
    sizes, select = [], check.select

    def counting(network, *arguments, **options):
        sizes.append(sum(weight.numel() for weight in network.parameters()))
        return select(network, *arguments, **options)

    monkeypatch.setattr(check, "select", counting)
    return sizes


@pytest.mark.integration
@pytest.mark.parametrize("kind", PUBLISHED)
def test_a_published_models_proxy_is_small_and_checks_its_paths(kind, proxy_weights):
    settings, packs = PUBLISHED[kind]
    verdict = examine(kind, settings)
    assert "chunked-logits" in verdict.paths and ("packing" in verdict.paths) == packs, verdict
    assert set(verdict.rejected) <= {"packing", "fused-attention"}
    assert max(proxy_weights) < 1e8


def test_a_model_that_can_not_be_narrowed_gets_a_shallow_proxy(proxy_weights):
    settings = {"hidden_size": 32, "num_hidden_layers": 9, "num_heads": 8, "head_dim": 8, "state_size": 8,
                "n_groups": 1, "chunk_size": 16}  # fmt: skip
    assert "chunked-logits" in examine("mamba2", settings).paths


def test_a_model_without_any_proxy_runs_plain_and_says_why(monkeypatch):
    monkeypatch.setattr(proxy, "MAX_WEIGHTS", 0)
    verdict = examine("llama", PUBLISHED["llama"][0])
    assert not verdict.paths and "no small proxy model could be checked" in str(verdict)


@pytest.mark.parametrize("key", ["lora.quantize=4bit", "data.added_tokens=[<new>]"])
def test_a_proxy_has_the_models_4_bit_layers_and_added_tokens(model, monkeypatch, key):
    monkeypatch.setattr(assembly, "LARGE", 0)
    kinds, select = set(), check.select

    def looking(network, *arguments, **options):
        kinds.update(type(module).__name__ for module in network.modules())
        return select(network, *arguments, **options)

    monkeypatch.setattr(check, "select", looking)
    folder = model("llama", config={"hidden_size": 64, "intermediate_size": 128})
    network, _, _ = networks.build(folder, "sft", True, key)
    assert kinds & {"Linear4bit", "TrainableTokensLayer"}
    assert {"packing", "chunked-logits", "linear"} <= set(network.fast_paths)


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("where", ["a fast path", "the precision's check"])
def test_memory_that_runs_out_in_a_check_is_blamed_on_nothing_else(
    model, monkeypatch, large, where
):
    attend = dispatch.attend

    def exhausting(*arguments, **options):
        if where == "a fast path" or torch.is_autocast_enabled("cpu"):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return attend(*arguments, **options)

    monkeypatch.setattr(assembly, "LARGE", 0 if large else 10**9)
    monkeypatch.setattr(dispatch, "attend", exhausting)
    with pytest.raises(tunewell.Refused, match=r"CUDA out of memory.*Free some memory"):
        tiny.train(model("llama"), tiny.exchanges(4), "compute.precision=bf16")
