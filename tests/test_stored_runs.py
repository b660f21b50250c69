"""Run folders of each released format open, and go on."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import stored
import tiny
import tunewell
from tunewell.workflows.status import Run

TASKS = ("classify", "sft", "dpo", "embed")
PROMPT = "the day was"


@pytest.fixture(params=stored.FORMATS, ids=lambda path: path.name)
def unpack(request):
    """Gives a task's finished run and its interrupted twin."""

    def runs(task):
        folder = stored.unpack(request.param, task)
        return Run(folder / "finished"), Run(folder / "interrupted")

    return runs


def plain_answer(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained("runs/base")
    ids = tokenizer(PROMPT, return_tensors="pt")["input_ids"]
    written = model.generate(input_ids=ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :]
    return tokenizer.decode(written, skip_special_tokens=True).strip(" ")


def our_answer(run):
    (answer,) = tunewell.predict(run, [{"prompt": PROMPT}], max_new_tokens=5)
    return answer["text"]


@pytest.mark.parametrize("task", TASKS)
def test_a_finished_run_opens_whole(unpack, task):
    finished, interrupted = unpack(task)
    assert (finished.state, interrupted.state) == ("succeeded", "interrupted")
    assert {"finished", "interrupted"} <= {run.path.name for run in tunewell.list()}
    assert tunewell.status(finished)["eval/loss"] == finished.summary["eval/loss"]
    assert any(line.startswith("Done: 8 steps") for line in tunewell.logs(finished))
    assert ("Classes" in tunewell.report(finished).read_text()) == (task == "classify")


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


def test_a_stored_embedder_gives_the_mean_of_its_tokens(unpack):
    finished, _ = unpack("embed")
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


@pytest.mark.parametrize("task", TASKS)
def test_an_interrupted_run_ends_as_its_unbroken_twin_did(unpack, task):
    finished, interrupted = unpack(task)
    before = interrupted.metrics
    tunewell.resume(interrupted)
    assert "Resuming from the checkpoint of step 4." in tunewell.logs(interrupted)
    assert interrupted.metrics[: len(before)] == before
    for key in ("loss", "eval/loss"):
        assert tiny.steps(interrupted, key) == pytest.approx(tiny.steps(finished, key), rel=1e-4)
    assert tiny.relative_error(tiny.weights(interrupted), tiny.weights(finished)) < 1e-3


@pytest.mark.parametrize("task", TASKS)
def test_a_stored_job_repeats_its_run(unpack, task):
    finished, _ = unpack(task)
    again = tunewell.train(finished.path / "job.yaml", "name=again")
    assert tiny.steps(again) == pytest.approx(tiny.steps(finished), rel=1e-4)


def test_a_checkpoint_that_two_workers_wrote_in_pieces_resumes():
    runs = stored.unpack(stored.FORMATS[0], "classify")
    shutil.rmtree(runs / "interrupted/checkpoints")
    shutil.copytree(stored.CHECKPOINT_3, runs / "interrupted/checkpoints")
    resumed = tunewell.resume(runs / "interrupted")
    assert "Resuming from the checkpoint of step 4." in tunewell.logs(resumed)
    assert tiny.relative_error(tiny.weights(resumed), tiny.weights(Run(runs / "finished"))) < 1e-3
