"""The xla engine, on eight of XLA's CPU devices."""

import collections
import functools
import os
import signal
from pathlib import Path

import peft
import pytest
import torch

import manual
import tiny
import tunewell
from interruptions import stop_after
from workers import sameness

pytestmark = pytest.mark.xla
EXAMPLE = Path(__file__).parents[2] / "examples/tpu/job.yaml"


def compilations():
    from torch_xla.debug import metrics

    return metrics.counter_value("CreateCompileHandles") or 0


def instructions(count):
    """Of 5 to 60 words."""
    rng = tiny.random.Random(count)
    return [
        {"instruction": tiny.sentence(rng, most=20), "context": tiny.sentence(rng, most=20) * (n % 2),
         "response": tiny.sentence(rng, most=20)}
        for n in range(count)
    ]  # fmt: skip


def test_gemma_with_lora_is_sharded_compiled_once_and_resumes_on_the_native_engine(
    model, monkeypatch
):
    import torch_xla
    from torch_xla.debug import metrics

    from tunewell.engines.xla import Xla

    folder = model("gemma", config=sameness.CALM)
    job = functools.partial(
        tunewell.train, EXAMPLE, f"model={folder}", f"data.train={tiny.write('rows.jsonl', instructions(75))}",
        "data={holdout: 11, max_length: 256}", "train={batch_tokens: 2100, steps: 14, learning_rate: 1e-2}", "eval.every=4",
        "compute={precision: fp32, micro_batch_tokens: 128}", "save={every: 100, keep: 9}", "name=null",
    )  # fmt: skip
    native, forward = job("compute.device=cpu"), Xla.forward
    seen, counts, micro_batches = {}, {}, collections.Counter()

    def watched(engine, objective, examples, key, last):
        step = key[1]
        seen["engine"] = engine
        counts.setdefault(step, compilations())
        micro_batches[step] += 1
        if step == 13:
            os.kill(os.getpid(), signal.SIGTERM)
        return forward(engine, objective, examples, key, last)

    with monkeypatch.context() as patch, pytest.raises(tunewell.Interrupted):
        patch.setattr(Xla, "forward", watched)
        job(name="run")
    assert len(set(micro_batches.values())) > 1
    assert counts[5] == counts[13] == compilations(), counts
    assert not metrics.counter_value("aten::_local_scalar_dense")
    for weight in (p for p in seen["engine"].network.parameters() if p.ndim > 1):
        shards = torch_xla._XLAC._get_local_shards([weight])[0]
        assert [8 * shard.numel() for shard, _ in shards] == pytest.approx(
            [weight.numel()] * 8, rel=0.02
        )
    run = tunewell.resume("run", "compute.device=cpu")
    assert run.summary["compute/engine"] == "native"
    for key in ("loss", "grad_norm", "eval/loss"):
        assert tiny.steps(run, key) == pytest.approx(tiny.steps(native, key), rel=2e-4)

    low = job("compute={precision: bf16, recompute: true}", "train.steps=4", "train.warmup=0")
    full = job("compute.device=cpu", "train.steps=4", "train.warmup=0")
    assert tiny.steps(low) == pytest.approx(tiny.steps(full), rel=0.01)
    loaded = [
        peft.AutoPeftModelForCausalLM.from_pretrained(each.path / "model") for each in (low, full)
    ]
    ids = torch.arange(10, 30)[None]
    with loaded[1].disable_adapter():
        untuned = loaded[1](ids).logits
    assert loaded[0](ids).logits.dist(loaded[1](ids).logits) < 0.2 * untuned.dist(
        loaded[1](ids).logits
    )


@pytest.mark.parametrize(
    ("task", "kind", "optimizer"),
    [("classify", "bert", "adamw"), ("classify", "deberta-v2", "sgd"), ("sft", "gpt2", "sgd")],
)
def test_every_weight_trains_as_on_the_native_engine_also_from_its_checkpoint(
    model, tmp_path, task, kind, optimizer
):
    words = [
        *sameness.job(model, tmp_path, task, kind=kind, optimizer=optimizer),
        "train={dropout: 0, steps: 9}",
        "eval.every=3",
    ]
    alone, start = (
        tunewell.train(*words),
        tunewell.train(*words, "train={steps: 1, learning_rate: 0}"),
    )
    with pytest.raises(tunewell.Interrupted):
        tunewell.train(*words, "name=run", train={"callbacks": [stop_after(2)]})
    run = tunewell.resume(tmp_path / "run", "compute.device=xla")
    assert (run.summary["compute/engine"], run.summary["compute/chips"]) == ("xla", 8)
    assert run.summary["fast_path"] == (kind != "deberta-v2")  # which only a CPU packs
    sameness.assert_same(run.path, alone, start, optimizer, same_path=False)


@pytest.mark.parametrize(
    ("kind", "rows", "key", "message"),
    [("bert", tiny.pairs, "name=a", "the task embed"), ("t5", tiny.exchanges, "name=a", "an encoder-decoder"),
     ("llama", tiny.exchanges, "compute.precision=fp16", "fp16"), ("llama", tiny.exchanges, "compute.engine=fsdp2", "go together")],
)  # fmt: skip
def test_what_xla_can_not_run_is_refused_plainly(model, kind, rows, key, message):
    with pytest.raises(tunewell.Refused, match=message):
        tiny.train(model(kind), rows(20), "compute.device=xla", key)
    assert not tunewell.list()


def test_a_notebook_plans_and_trains_twice_in_its_own_process(model):
    import nbclient
    import nbformat

    rows = tiny.write("rows.jsonl", tiny.exchanges(9))
    job = f"model={model('llama')!r}, data={{'train': {rows!r}}}, train={{'steps': 2}}, compute={{'engine': 'xla'}}"
    cells = [
        f"import tunewell; assert tunewell.plan({job})['estimate']['measured']",
        *[f"tunewell.train({job})"] * 2,
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, timeout=600).execute()
    first, second = tunewell.list()
    assert first.summary["compute/chips"] == 8 and tiny.steps(first) == tiny.steps(second)
    # This process finds the notebook's graphs on disk, though the CPU back end can't load them.
    from torch_xla.debug import metrics

    metrics.clear_counters()
    assert tiny.steps(tunewell.train(first.path / "job.yaml", name=None)) == tiny.steps(first)
    found = [metrics.counter_value(f"PersistentCache{n}") for n in ("Hit", "DeserializeFailure")]
    assert any(found) and not metrics.counter_value("PersistentCacheMiss")


def test_the_tpu_guide_and_its_notebook(model):
    import nbclient
    import nbformat

    page, rows = manual.guide("tpu"), tiny.write("rows.jsonl", instructions(30))
    small = [f"model={model('gemma')}", f"data.train={rows}", "data.max_length=256",
             "train={batch_tokens: 1000, steps: 2}"]  # fmt: skip
    planned, _ = manual.follow(page, manual.with_overrides(*small, "name=command"))
    assert "## Instruction" in planned and "8 x xla" in planned

    notebook = nbformat.read("notebook.ipynb", 4)
    (parameters,) = (c for c in notebook.cells if "parameters" in c.metadata.get("tags", ()))
    parameters.source = f"overrides = {small!r}"
    nbclient.NotebookClient(notebook, timeout=600).execute()
    by_command, by_notebook = tunewell.list()
    assert by_notebook.summary["compute/chips"] == 8
    assert tiny.steps(by_notebook) == tiny.steps(by_command)
    training, answer = (str(cell.outputs) for cell in notebook.cells[-3::2])
    assert "<polyline" in training and "'text':" in answer
