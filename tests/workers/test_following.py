"""Follows the manual's pages and the first guide, with tiny models in place of theirs."""

import json
import re
import shutil
from pathlib import Path

import datasets
import peft
import pytest
import transformers

import manual
import tiny
import tunewell
from workers.servers import arrived

pytestmark = pytest.mark.workers


def test_the_laptop_guide(model, hub):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    page, folder = manual.guide("laptop"), model("deberta")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def split(count, seed):
        texts = [row["text"] for row in tiny.labelled(count, seed)]
        labels = [number % 42 for number in range(count)]
        encoded = tokenizer(texts, padding="max_length", max_length=32)
        return datasets.Dataset.from_dict({"paragraph": texts, "label": labels, **encoded})

    splits = {"train": split(126, 0), "validation": split(42, 1), "test": split(42, 2)}
    datasets.DatasetDict(splits).save_to_disk("paragraphs")
    names = {f"topic {number}": number for number in range(42)}
    Path("labels.json").write_text(json.dumps(names))
    Path("new.csv").write_text("paragraph\ncold snow\n")
    small = (f"model={folder}", "train.steps=12", "eval.every=3", "save.every=3")
    planned, _, on_a10, _, predicted = manual.follow(page, manual.with_overrides(*small))

    assert "⟦topic " in planned and "cores" in planned and "for the whole job" in planned
    assert "of 22.0 GiB" in on_a10 and json.loads(predicted)["label"] in names
    run = tunewell.Run(Path("runs/topics"))
    assert run.summary["fast_path"] and run.summary["rows/test"] == 42
    assert run.summary["eval/accuracy"] == max(tiny.steps(run, "eval/accuracy"))
    assert len(list(run.path.glob("checkpoints/*"))) == 2
    assert len(EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss")) == 12
    assert transformers.AutoConfig.from_pretrained(arrived(hub, "me/topics")).label2id == names


def test_the_manuals_commands(model, hub):
    shutil.copytree(manual.ROOT / "examples", "examples")
    for name in ("train.csv", "new.csv"):
        shutil.copy(f"examples/tickets/{name}", name)
    shutil.copy(manual.ROOT / "tests/importer/three_nodes.sh", "launch.sbatch")
    Path("lora_sft.yaml").write_text("model_name_or_path: a/b\nstage: sft\ndataset: notes\n")
    Path("slurm-4711.out").write_text("torch.OutOfMemoryError: CUDA out of memory.\n")
    Path("job.yaml").write_text(f"model: {model('bert')}\ndata: {{train: train.csv}}\n")
    tiny.write("preferences.jsonl", tiny.preferences(9))
    support = (model("llama"), tiny.exchanges(9), "lora={}", "train={steps: 200, batch_size: 1}")
    tiny.train(*support, "name=support")
    for copy in ("runs/my-sft", "runs/my-run"):
        shutil.copytree("runs/support", copy)
    shutil.copytree("runs/support/model", "path/to/any-peft-adapter")

    def small(words):
        if words[0] in ("serve", "export"):  # which tests/shipping runs
            return [*words, "--help"]
        more = ["train.steps=2"] if words[0] in ("plan", "train") else []
        has_default_model = more and words[1] == "data.train=train.csv"
        if has_default_model or "examples/tickets/job.yaml" in words:
            more += [f"model={model('bert')}"]
        return words + more + ["name=NAME"] * ("compute.workers=4" in words)

    printed = {
        page: "".join(manual.follow(page, small))
        for page in ("README.md", "docs/data.md", "docs/deploying.md", "docs/doctor.md", "docs/hardware.md",
                     "docs/slurm.md", "docs/preferences.md", "docs/tracking.md", "docs/workers.md")
    }  # fmt: skip
    assert printed["README.md"].count('"confidence"') == 5
    assert "rows        100 train, 20 eval, 0 test; 0 skipped" in printed["docs/data.md"]
    assert "cuda-out-of-memory" in printed["docs/doctor.md"]
    assert "gpus_per_node: H100:8" in printed["docs/slurm.md"]
    assert hub.repos["me/intents"]["commits"] and Path("runs/comparison.html").exists()
    assert {run.state for run in tunewell.list()} == {"succeeded"}
    assert {"bot", "support-merged", "NAME"} < {run.name for run in tunewell.list()}


def test_the_page_on_judging(model):
    page, bert = "docs/judging.md", model("bert")
    shutil.copy(manual.ROOT / "examples/tickets/train.csv", "test.csv")
    job = f"model: {bert}\ndata: {{train: test.csv}}\ntrain: {{steps: 4}}\n"
    Path("search.yaml").write_text(job + manual.blocks(page, "yaml")[-1])
    Path("job.yaml").write_text(job)
    tunewell.train("job.yaml", "name=intents")
    tunewell.train("job.yaml", "name=intents-lora", "lora={}")
    printed = "".join(manual.follow(page, lambda words: words))
    assert printed.count("The difference is") == 2 and "The winner is" in printed
    assert all(
        map(Path.exists, map(Path, ["mistakes.csv", "suspects.csv", "runs/search/best.yaml"]))
    )


def test_the_manuals_python(model, mlflow_server, capsys):
    import mlflow

    shutil.copytree(manual.ROOT / "examples", "examples")
    job = Path("examples/tickets/job.yaml")
    job.write_text(re.sub(r"model: .*", f"model: {model('bert')}", job.read_text()))
    exec(*manual.blocks("docs/jobs.md", "python"), {})
    assert "succeeded" in capsys.readouterr().out

    classifier = (model("bert"), tiny.labelled(9), "train.steps=1")
    runs = [
        tiny.train(*classifier, f"track.mlflow={mlflow_server.uri}", "name=whole"),
        tiny.train(model("llama"), tiny.exchanges(9), "train.steps=1", "lora={}"),
        tiny.train(*classifier, "lora={}"),
    ]
    names = {"transformers": transformers, "peft": peft, "mlflow": mlflow}
    for run, text in zip(runs, manual.blocks("docs/runs.md", "python"), strict=True):
        exec(text.replace("NAME", run.name), names)
    assert names["stops"] == [3] and set(names["model"].config.label2id) == set(tiny.TOPICS)
    mlflow.set_tracking_uri(mlflow_server.uri)
    (found,) = mlflow.search_runs(experiment_names=["whole"], output_format="list")
    exec(
        manual.blocks("docs/tracking.md", "python")[0].replace("/ID/", f"/{found.info.run_id}/"),
        names,
    )
