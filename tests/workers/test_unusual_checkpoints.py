"""Sharded engines read quantized checkpoints, and Marian's, as one process does."""

import json

import pytest

import altered
import tiny
import tunewell
import zoo
from tunewell.workflows.status import Run
from workers import sameness

pytestmark = pytest.mark.workers


def test_sharded_runs_equal_a_lone_one_and_save_plain_weights(model, tmp_path):
    with pytest.MonkeyPatch.context() as patch:  # MXFP4 has blocks of 32 values
        patch.setitem(zoo.ALL, "gpt_oss", zoo.ALL["gpt_oss"] | {"intermediate_size": 64})
        gpt_oss = zoo.save(tmp_path / "gpt-oss", "gpt_oss")
    cases = {
        "fp8": (altered.fp8(model("qwen3_moe"), "fp8")[0], "zero3"),
        "mxfp4": (altered.mxfp4(gpt_oss, "mxfp4"), "fsdp2"),
        "marian": (altered.seq2seq(tmp_path / "marian", "marian"), "fsdp2"),
    }
    rows = tiny.write(tmp_path / "rows.jsonl", tiny.exchanges(4))
    keys = [
        f"data={{train: {rows}, eval: {rows}}}",
        "eval.repeats=keep",
        "train={steps: 2, warmup: 0, dropout: 0, optimizer: sgd, learning_rate: 0.1}",
        "compute={device: cpu, precision: fp32}",
    ]
    entries = [
        ["train", [f"model={folder}", f"name={name}", *keys, *sameness.ENGINES[engine]], None]
        for name, (folder, engine) in cases.items()
    ]
    sameness.torchrun(2, entries, tmp_path)

    for name, (folder, _) in cases.items():
        sharded = Run(tmp_path / "runs" / name)
        alone = tunewell.train(f"model={folder}", *keys)
        assert tiny.steps(sharded) == pytest.approx(tiny.steps(alone), rel=1e-4)
        for run in (sharded, alone):
            config = json.loads((run.path / "model/config.json").read_text())
            assert "quantization_config" not in config
            reloaded = tunewell.eval(run, rows)["loss"]
            assert reloaded == pytest.approx(alone.summary["eval/loss"], rel=1e-4)
