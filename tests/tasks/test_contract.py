"""What holds for every task, a user's included.

On several workers and on a GPU, the same cases run in workers/test_same_result.py and gpu/test_tasks.py.
"""

import functools
import inspect
import re
import shutil
from pathlib import Path

import pytest
import torch

import contract
import tiny
import tunewell
from tunewell.tasks import registry
from tunewell.tasks.base import Task

CONSENT = "trust_remote_code=true"
each_task = pytest.mark.parametrize("case", contract.CASES.values(), ids=contract.CASES)


def test_every_built_in_task_is_a_case():
    assert set(contract.CASES) == {*registry.TASKS, "counts"}


def test_task_stays_small():
    kinds = property | classmethod | functools.cached_property
    members = {name: value for name, value in vars(Task).items() if not name.startswith("_")}
    methods = [n for n, v in members.items() if inspect.isfunction(v) or isinstance(v, kinds)]
    assert len(methods) <= 25, "Put an ability that few tasks have into tasks/protocols.py."


def test_no_file_outside_the_tasks_and_the_importer_names_a_task():
    package = Path(tunewell.__file__).parent
    ordinary = {"tag", "reward"}  # words, which count only as a whole string
    names = [f'"{name}"(?!:)' if name in ordinary else name for name in registry.TASKS]
    # The keys that one task reads are declared, resolved and copied like all others.
    its_keys = re.compile(
        r'\w+\.grpo|grpo\.\w+|"grpo"|class Grpo|grpo: Grpo|loss: Literal.*|\)\?kto'
    )
    name = re.compile(rf"(?<![a-z_/=])({'|'.join(names)})(?![a-z_])", re.IGNORECASE)
    mentions = [
        f"{file.relative_to(package)}: {line.strip()}"
        for file in package.rglob("*")
        if file.suffix in (".py", ".html", ".jinja")
        and file.relative_to(package).parts[0] not in ("tasks", "importer")
        and file.name not in ("migrate.py", "old_checkpoints.py")  # which tell what each task did
        for line in file.read_text().splitlines()
        if name.search(its_keys.sub("", line))
    ]
    assert mentions == []


@each_task
def test_a_steps_loss_and_gradient_are_those_of_plain_transformers(model, tmp_path, case):
    rows, keys = case.rows(6, 0), ["train.dropout=0", "compute.micro_batch_tokens=48"]
    run, gradient = tiny.gradient(model(case.kind), rows, *keys, *case.keys(tmp_path))
    plain, tokenizer = contract.plain(case, run)
    loss = case.loss(plain, tokenizer, rows)
    loss.backward()
    expected = {name: grad for name, grad in tiny.gradients_of(plain).items() if name in gradient}
    assert tiny.steps(run) == pytest.approx([loss.item()], rel=1e-5, abs=1e-7)
    assert tiny.relative_error(gradient, expected) < 1e-4


@each_task
@pytest.mark.parametrize("lora", [[], ["lora.rank=2"]], ids=["full", "lora"])
@pytest.mark.integration
def test_a_resumed_run_ends_as_an_unbroken_one(model, tmp_path, case, lora):
    def stop(line):
        if line["step"] == 2 and "loss" in line:
            raise ValueError("a power cut")

    keys = ["train={steps: 4, batch_size: 4}", "save.every=1", "data.holdout=4", *lora]
    job = model(case.kind), case.rows(20, 0), *keys, *case.keys(tmp_path)
    unbroken = tiny.train(*job)
    with pytest.raises(tunewell.Failed, match="a power cut"):
        tiny.train(*job, "name=broken", train={"callbacks": [stop]})
    resumed = tunewell.resume("broken", "train.callbacks=null")
    assert tiny.steps(resumed) == tiny.steps(unbroken)
    assert tiny.steps(resumed, "eval/loss") == tiny.steps(unbroken, "eval/loss")
    assert tiny.relative_error(tiny.weights(resumed), tiny.weights(unbroken)) == 0


@each_task
def test_the_saved_model_predicts_alike_in_plain_transformers_and_once_loaded(
    model, tmp_path, case
):
    rows, new = case.rows(12, 0), case.rows(3, 1)
    keys = ["train.steps=2", f"data.eval={tiny.write('new.jsonl', new)}", *case.keys(tmp_path)]
    run = tiny.train(model(case.kind), rows, *keys)
    plain, tokenizer = contract.plain(case, run)
    with torch.no_grad():
        expected = [case.prediction(plain, tokenizer, row) for row in new]
    scores = tunewell.eval(run, new, CONSENT)
    assert scores["loss"] == pytest.approx(run.summary["eval/loss"], rel=1e-5)

    predicted = tunewell.predict(run, new, CONSENT, max_new_tokens=4)
    loaded = tunewell.load(run, CONSENT)
    shutil.rmtree(run.path)
    texts = [next(iter(row.values())) for row in new] if case.reads_one_text else new
    for results in (predicted, *(loaded.predict(d, max_new_tokens=4) for d in (new, texts))):
        for result, values in zip(results, expected, strict=True):
            ((name, value),) = values.items()
            assert result[name] == contract.close_to(value, 1e-5)


@each_task
@pytest.mark.integration
def test_an_adapter_and_its_merge_predict_alike(model, tmp_path, case):
    keys = ["train={steps: 2, learning_rate: 0.01}", "lora.rank=2", *case.keys(tmp_path)]
    run, new = tiny.train(model(case.kind), case.rows(12, 0), *keys), case.rows(2, 1)
    predicted = tunewell.predict(run, new, CONSENT, max_new_tokens=4)
    merged = tunewell.merge(run)
    shutil.rmtree(run.path)
    for result, expected in zip(
        tunewell.predict(merged, new, CONSENT, max_new_tokens=4), predicted, strict=True
    ):
        assert result == contract.close_to(expected, 1e-4)
