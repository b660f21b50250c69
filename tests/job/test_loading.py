from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import tunewell
from tunewell import Refused
from tunewell.job import loading

LEAST = "model: owner/model\ndata: {train: train.csv}\n"


def load(text=LEAST, *overrides):
    Path("jobs").mkdir(exist_ok=True)
    Path("jobs/job.yaml").write_text(text, encoding="utf-8")
    return loading.load(Path("jobs/job.yaml"), *overrides)


def test_the_schema_types_a_value_never_yamls_guess():
    job = load(
        "name: 12:00:00\nmodel: m\nrevision: 1.10\ntrain: {learning_rate: 5e-5, seed: 010}\n"
        "data:\n  train: t.csv\n  labels: [no, yes, 007]\n  template_args: {a: false, b: 'false', c: 2}"
    )
    assert (job.name, job.revision, job.data.labels) == ("12:00:00", "1.10", ["no", "yes", "007"])
    assert (job.train.learning_rate, job.train.seed) == (5e-5, 10)
    assert job.data.template_args == {"a": False, "b": "false", "c": 2}


def test_overrides_split_at_the_first_equals_merge_mappings_replace_lists_and_remove():
    job = load(
        LEAST + "lora: {rank: 4, targets: [a, b]}\neval: {patience: 2}\n",
        "name=a=b #1: c", "lora={dropout: 0.1}", "lora.targets=[c]", "eval=null", "slurm=null",
    )  # fmt: skip
    assert job.name == "a=b #1: c"
    assert (job.lora.rank, job.lora.dropout, job.lora.targets) == (4, 0.1, ["c"])
    assert job.eval.patience is None
    assert load(LEAST + "lora: {rank: 4}", "lora=null").lora is None
    assert load(LEAST, "lora.rank=null").lora is None


def test_overriding_one_of_a_pair_clears_the_other():
    train = load(
        LEAST + "train: {epochs: 3, batch_size: 8}", "train.steps=5", "train.batch_tokens=9"
    ).train
    assert (train.epochs, train.steps, train.batch_size, train.batch_tokens) == (None, 5, None, 9)


def test_paths_start_from_the_file_or_for_overrides_from_the_working_folder(tmp_path):
    job = load(
        LEAST + "output: out", "data.train.limit=20", "data.test=t.csv", "data.eval=owner/set"
    )
    assert (job.data.train.path, job.data.train.limit) == ([str(tmp_path / "jobs/train.csv")], 20)
    assert job.data.test.path == [str(tmp_path / "t.csv")]
    assert job.data.eval.path == ["owner/set"]
    assert (job.output, job.model) == (str(tmp_path / "jobs/out"), "owner/model")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LEAST + "train: {learning_rat: 1}", "train.learning_rat is not a job key. Did you mean train.learning_rate?"),
        (LEAST + "epochs: 1", "Did you mean train.epochs?"),
        ("modle: m\ndata: {train: t.csv}", "Did you mean model?"),
        ("model: m", "data.train is missing"),
        (LEAST + "model: again", "line 3: the key model is repeated"),
        (LEAST + "train: {warmup: 0.1}", "train.warmup can't be '0.1': give a whole number, or a share"),
        (LEAST + "train: {epochs: 2, steps: 5}", "train.epochs and train.steps are both set"),
        (LEAST + "train: {epochs: many}", "train.epochs can't be 'many'"),
        (LEAST + "train: {learning_rate: nan}", "train.learning_rate can't be 'nan'"),
        (LEAST + "train: {schedule: cos}", "'cosine', 'linear' or 'constant'"),
        (LEAST + "lora: true", "lora is a section, not a value. Set a key inside it, such as lora.rank"),
        (LEAST + "name: ../up", "name can't be '../up'"),
        (LEAST + "version: 3", "upgrade it"),
        (LEAST + "train:\n\tepochs: 1", "line 4: this is not valid YAML"),
        ("text,label\na,b\n", "is not a job file"),
        ("a: &a [*a]", "with its aliases expanded"),
        ("a: " + "[" * 5000 + "]" * 5000, "levels"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "aliases"),
    ],
    ids=lambda value: value[-30:],
)  # fmt: skip
def test_a_faulty_job_is_refused_with_the_file_and_the_key(text, message):
    with pytest.raises(Refused) as refusal:
        load(text)
    assert "job.yaml" in str(refusal.value)
    assert message in str(refusal.value)


@pytest.mark.parametrize("override", ["token={}", "name={}", "{}", "train.epochs={}"])
def test_a_token_is_refused_without_being_repeated(override):
    token = "hf_" + "a" * 34
    with pytest.raises(Refused, match="HF_TOKEN") as refusal:
        load(LEAST, override.format(token))
    assert token not in str(refusal.value)


@given(st.lists(st.text(min_size=1), min_size=1, unique=True), st.text())
def test_any_text_survives_saving_the_job(labels, argument):
    data = {"train": "t.csv", "labels": labels, "template_args": {"a": argument}}
    job = loading.load(None, {"model": "m", "data": data, "train": {"learning_rate": 1e-5}})
    assert load(loading.dump(job)).model_dump() == job.model_dump()


def test_the_json_schema_accepts_a_job_and_rejects_an_unknown_key():
    job = yaml.safe_load(
        "model: m\ndata: {train: {path: [a.csv], limit: 5}, test: t.csv, holdout: 10%, "
        "columns: {text: [a, b], label: 2}}\nsave: {every: 10m}\nlora: {targets: all-linear}"
    )
    jsonschema.validate(job, tunewell.schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(job | {"train": {"epoch": 1}}, tunewell.schema())
