"""Run folders of each released format open, and go on."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import contract
import stored
import tiny
import tunewell
from tunewell.workflows.status import Run

TASKS = ("classify", "sft", "dpo", "embed")
LATER_JOBS = (*TASKS, "tag", "images", "kto", "grpo", "distill", "prefixed", "t5")
each_job = pytest.mark.parametrize(
    ("source", "task"),
    [*((stored.JOB_1, task) for task in TASKS), *((stored.JOB_2, task) for task in LATER_JOBS)],
    ids=lambda value: getattr(value, "name", value),
)
PROMPT = "the day was"


def twins(source, task):
    """A job's finished run and its interrupted twin."""
    if task == "images":
        pytest.importorskip("PIL")
    folder = stored.unpack(source, task)
    return Run(folder / "finished"), Run(folder / "interrupted")


@pytest.fixture(params=stored.FORMATS, ids=lambda path: path.name)
def unpack(request):
    return lambda task: twins(request.param, task)


def plain_answer(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained("runs/base")
    ids = tokenizer(PROMPT, return_tensors="pt")["input_ids"]
    written = model.generate(input_ids=ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :]
    return tokenizer.decode(written, skip_special_tokens=True).strip(" ")


def our_answer(run):
    (answer,) = tunewell.predict(run, [{"prompt": PROMPT}], max_new_tokens=5)
    return answer["text"]


@each_job
def test_a_finished_run_opens_whole(source, task):
    finished, interrupted = twins(source, task)
    assert (finished.state, interrupted.state) == ("succeeded", "interrupted")
    assert {"finished", "interrupted"} <= {run.path.name for run in tunewell.list()}
    assert tunewell.status(finished)["eval/loss"] == finished.summary["eval/loss"]
    assert any(line.startswith("Done: 8 steps") for line in tunewell.logs(finished))
    has_classes = task in ("classify", "tag", "images", "distill")
    assert ("Classes" in tunewell.report(finished).read_text()) == has_classes


@pytest.mark.parametrize("task", LATER_JOBS)
def test_a_finished_run_predicts_and_scores_as_it_did_when_it_was_stored(task):
    finished, _ = twins(stored.JOB_2, task)
    then = json.loads(Path("runs/answers.json").read_text())
    predictions = list(tunewell.predict(finished, "runs/new.jsonl", **then["options"]))
    assert predictions == contract.close_to(then["predictions"], 1e-4)
    scores = tunewell.eval(finished, "runs/train.jsonl")
    assert {key: scores[key] for key in then["scores"]} == pytest.approx(then["scores"], rel=1e-4)


def test_a_finished_sweep_opens_and_a_stopped_one_ends_as_it_did():
    pytest.importorskip("optuna")
    stored.unpack(stored.JOB_2, "sweep")
    with stored.portable_sweeps():
        results = [tunewell.sweep("runs/sweep.yaml", name=n) for n in ("finished", "interrupted")]
    finished, resumed = ([trial["score"] for trial in each["trials"]] for each in results)
    record = json.loads((stored.JOB_2 / "sweep/finished/sweep.json").read_text())
    assert finished == [trial["score"] for trial in record["trials"]]
    assert resumed == pytest.approx(finished, rel=1e-4)
    assert "Resuming from the checkpoint of step 4." in tunewell.logs("interrupted-trial-2")
    again = tunewell.train("runs/finished/best.yaml", "name=again")
    assert again.summary["eval/loss"] == pytest.approx(min(finished), rel=1e-4)


@pytest.mark.shipping
@pytest.mark.parametrize(("task", "kind"), [("classify", "onnx"), ("sft", "gguf")])
def test_a_stored_export_is_known_as_ours_and_is_replaced(task, kind):
    finished, _ = twins(stored.JOB_2, task)
    before = json.loads(Path("runs/exported/export.json").read_text())
    assert tunewell.export(finished, format=kind, to="runs/exported")["verified"]
    assert json.loads(Path("runs/exported/export.json").read_text())["files"] == before["files"]


def test_a_stored_classifier_predicts_as_in_transformers(unpack):
    finished, _ = unpack("classify")
    (ours,) = tunewell.predict(finished, [{"text": "cold snow"}])
    (plain,) = transformers.pipeline("text-classification", finished.path / "model")("cold snow")
    assert ours == {"label": plain["label"], "confidence": pytest.approx(plain["score"], abs=1e-5)}


@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_a_stored_language_model_answers_as_in_transformers(unpack, task):
    finished, _ = unpack(task)
    auto = peft.AutoPeftModelForCausalLM if task == "sft" else transformers.AutoModelForCausalLM
    assert our_answer(finished) == plain_answer(auto.from_pretrained(finished.path / "model"))


def test_a_stored_embedder_gives_the_mean_of_its_tokens():
    finished, _ = twins(stored.JOB_1, "embed")
    (ours,) = tunewell.predict(finished, [{"anchor": "cold snow"}])
    (tokens,) = transformers.pipeline("feature-extraction", finished.path / "model")("cold snow")
    plain = torch.tensor(tokens).mean(0)
    assert torch.cosine_similarity(torch.tensor(ours["embedding"]), plain, 0) > 1 - 1e-6


def test_a_stored_merge_opens_and_is_made_again(unpack):
    finished, _ = unpack("sft")
    merged = Run(Path("runs/merged").absolute())
    assert merged.state == "succeeded" and our_answer(merged) == our_answer(finished)
    assert tunewell.report(merged).is_file()
    best = finished.path / f"checkpoints/step-{finished.summary['best_step']}"
    for name, source in (("from-run", finished), ("from-checkpoint", best)):
        again = tunewell.merge(source, name=name)
        assert tiny.relative_error(tiny.weights(again), tiny.weights(merged)) < 1e-6


@each_job
def test_an_interrupted_run_ends_as_its_unbroken_twin_did(source, task):
    finished, interrupted = twins(source, task)
    before = interrupted.metrics
    stopped_at = before[-1]["step"]
    assert 0 < stopped_at < 8
    tunewell.resume(interrupted)
    assert f"Resuming from the checkpoint of step {stopped_at}." in tunewell.logs(interrupted)
    assert interrupted.metrics[: len(before)] == before
    for key in ("loss", "eval/loss"):
        assert tiny.steps(interrupted, key) == pytest.approx(tiny.steps(finished, key), rel=1e-4)
    assert tiny.relative_error(tiny.weights(interrupted), tiny.weights(finished)) < 1e-3


@each_job
def test_a_stored_job_repeats_its_run(source, task):
    finished, _ = twins(source, task)
    keys = ["eval.repeats=keep"] if task == "distill" else []  # Its teacher saw its holdout.
    again = tunewell.train(finished.path / "job.yaml", "name=again", *keys)
    # GRPO's fourth gradient is almost zero, so Adam magnifies its rounding, which differs by CPU.
    compared = slice(4 if task == "grpo" else None)
    expected = pytest.approx(tiny.steps(finished)[compared], rel=1e-4, abs=1e-6)
    assert tiny.steps(again)[compared] == expected


def test_a_checkpoint_that_two_workers_wrote_in_pieces_resumes():
    runs = stored.unpack(stored.JOB_1, "classify")
    shutil.rmtree(runs / "interrupted/checkpoints")
    shutil.copytree(stored.CHECKPOINT_3, runs / "interrupted/checkpoints")
    resumed = tunewell.resume(runs / "interrupted")
    assert "Resuming from the checkpoint of step 4." in tunewell.logs(resumed)
    assert tiny.relative_error(tiny.weights(resumed), tiny.weights(Run(runs / "finished"))) < 1e-3
