"""A sweep ranks its trials by a metric that compares them, or is refused before the first."""

import re
from pathlib import Path

import pytest

import tiny
import tunewell
from tunewell.job import loading
from tunewell.workflows.sweep.comparable import ranked_fairly

ROWS = {"bert": tiny.labelled, "llama": tiny.exchanges}


@pytest.fixture
def sweep_job(model):
    def make(name, space, *overrides):
        tiny.write("train.jsonl", ROWS[name](40))
        tiny.write("eval.jsonl", ROWS[name](10, seed=1))
        keys = {"model": str(model(name)), "data": {"train": "train.jsonl"}}
        return loading.load(None, keys, *overrides, {"sweep": {"space": space}})

    return make


@pytest.mark.parametrize(
    ("name", "space", "overrides", "fix"),
    [
        ("bert", {"train.seed": {"int": [0, 9]}}, [], "name it in data.eval"),
        ("bert", {"data.holdout": [5, 10]}, [], "name it in data.eval"),
        ("bert", {"data.train.limit": [20, 40]}, [], "name it in data.eval"),
        ("bert", {"train.seed": [0, 1]}, ["data.eval={path: eval.jsonl, limit: 4}"], "same rows"),
        ("bert", {"data.label_type": ["single", "multiple"]}, [], "one sweep for each"),
        ("llama", {"data.loss_on": ["response", "all"]}, [], "eval.metric=chrf"),
        ("llama", {"data.template": ["plain", "chatml"]}, [], "eval.metric=chrf"),
        ("llama", {"train.beta": [0.1, 0.5]}, ["eval.metric=loss"], "eval.metric=accuracy"),
        ("llama", {"grpo.weights": [[1, 1], [1, 5]]}, ["grpo.rewards=[json, length]"], "reward/NAME"),
    ],
)  # fmt: skip
def test_scores_that_would_not_compare_are_refused(sweep_job, name, space, overrides, fix):
    with pytest.raises(tunewell.Refused, match=f"{next(iter(space))} changes.*{re.escape(fix)}"):
        ranked_fairly(sweep_job(name, space, *overrides))


@pytest.mark.parametrize(
    ("name", "space", "overrides"),
    [
        ("bert", {"train.seed": [0, 1]}, ["data.eval=eval.jsonl"]),
        ("bert", {"data.max_length": [4, 64]}, []),
        ("bert", {"train.class_weights": ["balanced", {"low": 3}]}, ["eval.metric=loss"]),
        ("llama", {"data.max_length": [100, 120]}, []),  # neither of which cuts a row
        ("llama", {"data.template": ["plain", "chatml"]}, ["eval.metric=chrf"]),
        ("llama", {"train.beta": [0.1]}, []),
    ],
)
def test_scores_that_compare_keep_their_metric(sweep_job, name, space, overrides):
    job = sweep_job(name, space, *overrides)
    assert ranked_fairly(job) is job


def test_models_are_compared_by_loss_only_under_one_tokenizer(sweep_job, model):
    import transformers

    base = model("llama")
    for name in ("same", "other"):
        transformers.AutoModelForCausalLM.from_pretrained(base).save_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        if name == "other":
            tokenizer.add_tokens([row["completion"] for row in tiny.exchanges(40)])
        tokenizer.save_pretrained(name)
    job = sweep_job("llama", {"model": [str(base), "./same"]})
    assert ranked_fairly(job) is job
    with pytest.raises(tunewell.Refused, match="model changes the tokens"):
        ranked_fairly(sweep_job("llama", {"model": [str(base), "./other"]}))


def test_a_key_is_found_inside_a_searched_section(sweep_job):
    job = sweep_job("llama", {"train": [{"loss": "dpo"}, {"loss": "ipo"}]})
    assert ranked_fairly(job).eval.metric == "accuracy"


def test_preference_losses_are_ranked_by_accuracy(model):
    result = tunewell.sweep(
        f"model={model('llama')}",
        "train.steps=1",
        "compute={device: cpu, precision: fp32}",
        data={"train": tiny.preferences(16), "holdout": 6},
        sweep={"space": {"train.loss": ["dpo", "ipo"]}},
    )
    assert result["metric"] == "accuracy" and "metric: accuracy" in result["job"]
    for trial in result["trials"]:
        assert trial["score"] == tunewell.Run(Path(trial["run"])).summary["eval/accuracy"]
