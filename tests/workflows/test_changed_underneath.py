"""Files that have changed or been damaged since a run read them."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import interruptions
import tiny
import tunewell
from tunewell import Refused


def test_an_overwritten_base_is_noticed_by_every_command(model):
    base = shutil.copytree(model("llama"), Path("base").absolute())
    job = base, tiny.exchanges(8), "lora.rank=2", "train.steps=4", "save.every=1"
    done = tiny.train(*job)
    with pytest.raises(tunewell.Interrupted):
        tiny.train(*job, "name=cut", train={"callbacks": [interruptions.stop_after(2)]})
    weights = load_file(base / "model.safetensors")
    changed = "model.layers.1.mlp.up_proj.weight"
    save_file(weights | {changed: weights[changed] + 1e-3}, base / "model.safetensors")

    commands = [
        lambda: tunewell.resume("cut", "train.callbacks=null"),
        lambda: tunewell.predict(done, ["hot"]),
        lambda: tunewell.eval(done.path / "model", "train.jsonl"),
        lambda: tunewell.merge(done),
        lambda: tunewell.merge(done.path / "checkpoints/step-4"),
        lambda: tiny.train(done.path, "train.jsonl"),
    ]
    for command in commands:
        with pytest.raises(Refused, match=r"no longer holds the weights|has changed since"):
            command()
    save_file(dict(reversed(weights.items())), base / "model.safetensors", {"format": "pt"})
    assert commands[0]().state == "succeeded"


@pytest.mark.parametrize("file", ["tokens.bin", "field-loss_mask.bin", "lengths.bin"])
def test_a_zeroed_token_cache_is_filled_again(model, file):
    def contents():
        ready = tiny.prepared(model("llama"), tiny.exchanges(5))
        examples = [
            (e.tokens.tolist(), e.fields["loss_mask"].tolist()) for e in tiny.examples(ready)
        ]
        return ready.splits["train"].cache.folder, examples

    folder, before = contents()
    (folder / file).write_bytes(bytes((folder / file).stat().st_size))
    assert contents()[1] == before


@pytest.mark.parametrize(("part", "best"), [("weights", 4), ("optimizer", 2)])
def test_a_damaged_best_checkpoint_costs_no_steps(model, capsys, part, best):
    def falling(predictions, references):
        scores.append(-len(scores))
        return scores[-1]

    scores = []
    keys = "train.steps=6", "eval.every=2", "save.every=2", "data.holdout=3", "name=cut"
    with pytest.raises(tunewell.Interrupted):
        tiny.train(
            model("bert"), tiny.labelled(12), *keys,
            eval={"metric": falling}, train={"callbacks": [interruptions.stop_after(4)]},
        )  # fmt: skip
    Path(f"runs/cut/checkpoints/step-2/{part}.safetensors").write_bytes(b"damaged")
    run = tunewell.resume("cut", "train.callbacks=null")
    assert "Resuming from the checkpoint of step 4" in capsys.readouterr().err
    assert (run.summary["steps"], run.summary["best_step"]) == (6, best)


@pytest.mark.parametrize(
    "rename",
    [lambda key: key.replace("base_model.model.", "base_model.model.module."),
     lambda key: key.replace("layers.1.mlp", "layers.7.mlp")],
)  # fmt: skip
def test_an_adapter_whose_keys_miss_their_layers_is_refused(model, rename):
    run = tiny.train(model("llama"), tiny.exchanges(4), "lora.rank=2", "train.steps=1")
    file = shutil.copytree(run.path / "model", Path("adapter")) / "adapter_model.safetensors"
    save_file({rename(key): value for key, value in load_file(file).items()}, file)
    for command in (tunewell.merge, lambda adapter: tunewell.eval(adapter, "train.jsonl")):
        with pytest.raises(Refused, match="doesn't match the layers"):
            command("adapter")
    assert not Path("runs/adapter-merged").exists()
