import pytest

import tiny
import tunewell
from tunewell import Refused
from tunewell.job import loading, secrets

BODY = "aBcDeFgHiJkLmNoPqRsTuVwXyZaBcDeFgH"


@pytest.mark.parametrize(
    "token",
    [f"hf_{BODY}", f"hf_{BODY[:24]}", f"hf_oauth_{BODY}.{BODY}-x", f"hf_jwt_{BODY}.{BODY}_x"],
)
def test_a_hub_token_is_refused_and_redacted_in_each_spelling(token):
    with pytest.raises(Refused, match="holds a Hub token"):
        secrets.refuse_tokens({"model": token})
    assert secrets.is_secret("NOTE", token)
    assert secrets.redact(f"401 for '{token}' here") == "401 for '***' here"


@pytest.mark.parametrize(
    "name", ["hf_hub_download_with_a_long_name", "data/hf_distilbertbaseuncased", f"rlhf_{BODY}"]
)
def test_a_name_that_only_starts_like_a_token_is_left_alone(name):
    assert not secrets.is_secret("NOTE", name) and secrets.redact(name) == name


@pytest.mark.parametrize(
    "keys",
    [
        {"env": {"HTTPS_PROXY": "http://me:HUNTER22@proxy:3128"}},
        {"env": {"INDEX": "https://example.org/simple?access_token=HUNTER22"}},
        {"env": {"OPENAI_APIKEY": "HUNTER22"}},
        {"env": {"PGPASSWORD": "HUNTER22"}},
        {"env": {"OPENAI_API_KEY_2": "HUNTER22"}},
        {"env": {"OTHER": "sk-proj-HUNTER22abcdefghijklmnop"}},
        {"slurm": {"setup": ["module load a", "export A=1 WANDB_API_KEY='HUNTER22'"]}},
        {"slurm": {"setup": "wandb login --relogin HUNTER22"}},
        {"slurm": {"setup": "git clone https://me:HUNTER22@example.org/a"}},
        {"slurm": {"options": {"export": "ALL,AWS_SECRET_ACCESS_KEY=HUNTER22"}}},
    ],
)
def test_a_secret_in_a_job_is_refused_and_not_repeated(keys):
    with pytest.raises(Refused, match="export it in your shell") as refusal:
        loading.load(None, {"model": "a/b", "data": {"train": "a.csv"}}, keys)
    assert "HUNTER22" not in str(refusal.value)


def test_what_only_resembles_a_secret_passes():
    env = {"TOKENIZERS_PARALLELISM": "false", "HF_TOKEN_PATH": "/a/b", "MONKEY": "1",
           "DB_PASSWORD_FILE": "/a", "URL": "https://me@example.org:8080/a?b=1"}  # fmt: skip
    setup = ['export HF_TOKEN="$(cat ~/token)"', "export API_KEY=$MINE", "hf auth login --token $T"]
    keys = {"model": "a/b", "data": {"train": "a.csv"}, "env": env, "slurm": {"setup": setup}}
    assert loading.load(None, keys).env == env


def test_an_earlier_run_with_a_secret_opens_and_its_report_hides_it(model):
    run = tiny.train(model("bert"), tiny.labelled(6), "train.steps=1")
    job = run.path / "job.yaml"
    job.write_text(job.read_text().replace("env: {}", "env: {OPENAI_APIKEY: HUNTER22}"))
    assert tunewell.predict(run, ["hot"])
    assert "HUNTER22" not in tunewell.report(run).read_text()
    with pytest.raises(Refused, match=r"env\.OPENAI_APIKEY looks like a secret"):
        tunewell.train(job, "name=again", "trust_remote_code=true")
