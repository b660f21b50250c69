import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import manual
import stored
import tiny
import tunewell
from tunewell.cli.commands import app
from tunewell.models.loading import model_loading
from tunewell.runs.folder import RunFolder


def command(*words, status=0):
    result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def as_json(*words):
    return json.loads(command(*words, "--json").stdout)


@pytest.fixture
def job(model):
    return [
        f"model={model('bert')}",
        f"data.train={tiny.write('my rows.jsonl', tiny.labelled(30))}",
    ]


COMMANDS_IN_ONE_PROCESS = """
import json, sys
from typer.testing import CliRunner
from tunewell.cli.commands import app
for words in json.loads(sys.argv[1]):
    status = CliRunner().invoke(app, words, catch_exceptions=False).exit_code
    print(json.dumps([status, sorted({"pydantic", "torch", "transformers"} & set(sys.modules))]))
"""


def test_commands_that_need_no_model_do_not_import_torch():
    stored.unpack(stored.JOB_2, "classify")
    script = str(manual.ROOT / "tests/importer/three_nodes.sh")
    instant = [["--help"], ["--version"]]
    light = [
        ["train", "--help"],
        ["list"],
        ["schema"],
        ["import", script],
        ["doctor", script],
        *([name, "finished"] for name in ("status", "logs", "report", "doctor", "trust")),
        ["cluster", "create", "a", "--dry-run"],
    ]
    refused = [["train", "model=m", "data.train=missing.csv"], ["cancel", "missing"]]
    words = [sys.executable, "-c", COMMANDS_IN_ONE_PROCESS, json.dumps(instant + light + refused)]
    results = [json.loads(line) for line in subprocess.check_output(words).splitlines()]
    statuses, imported = zip(*results, strict=True)
    assert list(statuses) == [0] * len(instant + light) + [2] * len(refused)
    assert imported[len(instant) - 1] == []
    assert imported[-1] == ["pydantic"]


def test_training_does_not_import_an_installed_deepspeed_that_it_does_not_use(job, monkeypatch):
    Path("site/deepspeed-1.dist-info").mkdir(parents=True)
    Path("site/deepspeed-1.dist-info/METADATA").write_text("Name: deepspeed\nVersion: 1\n")
    Path("site/deepspeed.py").write_text("raise SystemError('DeepSpeed takes seconds to import')")
    monkeypatch.syspath_prepend(Path("site").absolute())
    monkeypatch.delitem(sys.modules, "deepspeed", raising=False)
    assert as_json("train", *job, "train.steps=1")["state"] == "succeeded"


def test_a_run_from_start_to_the_command_that_it_suggests(job):
    trained = command("train", *job, "name=my run", "train.epochs=2", "--json")
    summary, lines = json.loads(trained.stdout), trained.stderr.splitlines()
    assert (summary["state"], summary["format"], summary["fast_path"]) == ("succeeded", 1, True)
    assert (summary["rows/train"], summary["rows/eval"]) == (27, 3)
    assert any(
        line.startswith("Training: step 1/8") and "examples/s" in line and "left" in line
        for line in lines
    )
    assert (
        "eval/accuracy" in "".join(lines[-9:])
        and "95% interval" in "".join(lines[-8:])
        and lines[-2].endswith("my run/report.html")
    )
    assert lines[-3].endswith("runs/my run/model")

    predicted = command(*shlex.split(lines[-1].removeprefix("Try: tunewell"))).stdout.splitlines()
    assert [set(json.loads(line)) for line in predicted] == [{"label", "confidence"}] * 30
    assert len(as_json("predict", "my run", "my rows.jsonl")) == 30
    assert as_json("eval", "my run", "my rows.jsonl")["rows"] == 30
    assert [run["name"] for run in as_json("list")] == ["my run"]
    assert as_json("status", "runs/my run")["step"] == 8
    assert "succeeded  8/8" in command("list").stdout
    assert command("logs", "my run", "--follow").stdout.splitlines()[-1] == lines[-1]
    assert "already succeeded" in command("resume", "my run").stderr
    written = {path.name for path in Path("runs/my run").iterdir()}
    assert written >= {
        "job.yaml",
        "status.json",
        "metrics.jsonl",
        "summary.json",
        "log.txt",
        "checkpoints",
    }
    assert "eval/accuracy" in Path("runs/my run/model/README.md").read_text()


def test_runs_without_a_name_are_numbered_and_a_name_in_use_is_refused(job):
    first, second = (as_json("train", *job, "train.steps=1", "output=out")["name"] for _ in "12")
    assert (first[-2:], second[-2:]) == ("-1", "-2")
    before = Path("out", first, "metrics.jsonl").read_text()
    refusal = command("train", *job, "output=out", f"name={first}", status=2).stderr
    assert f"tunewell resume out/{first}" in refusal
    assert Path("out", first, "metrics.jsonl").read_text() == before
    assert as_json("status", first, "--output", "out")["state"] == "succeeded"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=2", "Did you mean train.epochs?"),
        ("data.train=my row.jsonl", "There is no file my row.jsonl. Did you mean my rows.jsonl?"),
        ("data.test=.", "not one written by save_to_disk"),
        ("data.columns.text=body", "no column 'body' for data.columns.text"),
        ("data.group_by=customer", "no column 'customer' for data.group_by"),
        ("model=./nowhere", "there is no folder"),
        ("model=.", "holds no config.json"),
        ("data.max_length=257", "takes at most 256 tokens"),
        ("data.max_length=2", "no room for text"),
        ("lora.targets=[qeury]", "Did you mean query?"),
        ("eval.metric=perplexity", "this task has no perplexity"),
        ("task=sft", "is an encoder"),
        ("output=my rows.jsonl/runs", "not a folder that can be written"),
        ("compute.workers=0", "above 0, or auto"),
        ("data.train.split=test", "has no splits"),
        ("data.train=~nobody-at-all/a.csv", "There is no file"),
        pytest.param(f"data.train={'x' * 300}.csv", "Check the path", id="a name too long"),
        ("epochs", "not an override"),
    ],
)
def test_bad_input_gets_status_2_the_cause_and_no_run(job, override, message):
    assert message in command("train", *job, override, status=2).stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_file_without_rows_is_refused(job, split):
    Path("empty.csv").write_text("text,label\n")
    assert (
        "empty.csv has no rows"
        in command("train", *job, f"data.{split}=empty.csv", status=2).stderr
    )


def test_damaged_weights_are_refused(job, model):
    shutil.copytree(model("bert"), "other")
    Path("other/model.safetensors").write_bytes(b"cut short")
    assert "can't be read" in command("train", *job, "model=other", status=2).stderr
    Path("other/model.safetensors").unlink()
    assert "has no weights" in command("train", *job, "model=other", status=2).stderr
    assert not Path("runs").exists()


def test_remote_code_runs_only_on_request(job, model):
    shutil.copytree(model("bert"), "other")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}
    Path("other/config.json").write_text(json.dumps(config))
    Path("other/code.py").write_text("open('ran', 'w')")
    assert "trust_remote_code=true" in command("train", *job, "model=other", status=2).stderr
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "words", [("status", "x"), ("logs", "."), ("resume", "x"), ("predict", "x", "a.csv")]
)
def test_what_is_no_run_is_refused(words):
    assert "tunewell list" in command(*words, status=2).stderr


def test_a_run_has_one_writer_and_is_never_running_once_that_is_gone(job):
    folder = RunFolder(Path(as_json("train", *job, "train.steps=1", "name=run")["path"]))
    with folder.owned():
        folder.start_attempt(5)
        assert as_json("status", "run")["state"] == "running"
        assert "another process" in command("resume", "run", status=2).stderr
    assert as_json("status", "run")["state"] == "interrupted"


def test_a_run_of_a_newer_format_is_refused_and_hides_no_other(job):
    command("train", *job, "train.steps=1", "name=old")
    shutil.copytree("runs/old", "runs/new")
    Path("runs/new/status.json").write_text('{"format": 2}')
    assert "newer tunewell" in command("status", "new", status=2).stderr
    assert [run["state"] for run in as_json("list")] == ["unreadable", "succeeded"]


def test_plan_reports_the_data_without_weights_and_train_warns_alike(model, monkeypatch):
    rows = tiny.labelled(12)
    rows += [
        rows[0],
        rows[1] | {"label": "Low"},
        {"text": "hot " * 50, "label": "high"},
        {"text": "\x1b[2J"},
    ]
    job = [f"model={model('bert')}", f"data.train={tiny.write('a.jsonl', rows)}", "data.max_length=30",
           f"data.eval={tiny.write('b.jsonl', rows[2:5])}", "data.on_bad_row=skip"]  # fmt: skip
    with monkeypatch.context() as patch:
        patch.setattr(model_loading, "_from_pretrained", None)
        facts, shown = as_json("plan", *job, "--no-measure"), command("plan", *job, "--no-measure")
    assert not Path("runs").exists()
    assert (facts["task"], facts["rows"]) == ("classify", {"train": 15, "eval": 0, "test": 0})
    assert facts["label_counts"] == {"Low": 1, "high": 5, "low": 5, "mid": 4}
    counted = ("skipped", "truncated", "duplicates", "conflicts", "overlap")
    assert [facts[key] for key in counted] == [1, 1, 2, 1, {"eval": 3}]
    assert (facts["example"]["text"], facts["example"]["supervised"]) == (
        f"<s>{rows[0]['text']}</s>",
        "low",
    )
    assert "label: ⟦low⟧" in shown.stdout
    assert len(facts["warnings"]) == 7
    assert command("train", *job, "train.steps=1").stderr.startswith(shown.stderr)


def test_plan_marks_the_supervised_tokens_and_keeps_the_terminal_safe(model):
    rows = tiny.write("a.jsonl", [{"question": "Where\x1b[2J?", "answer": "Oslo"}])
    shown = command("plan", f"model={model('llama')}", f"data.train={rows}").stdout
    assert "### Instruction\nWhere\\x1b[2J?\n\n### Answer\n⟦Oslo</s>⟧\n\ndevice" in shown


def test_the_version_is_the_projects():
    """An editable install's metadata goes stale, so the packaging tests check the wheel's."""
    assert command("--version").stdout == f"tunewell {tunewell.__version__}\n"


def test_bash_completes_commands_flags_runs_and_keys():
    Path("runs/topics").mkdir(parents=True)
    Path("runs/topics/status.json").touch()
    script = f"""
PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH
eval "$(tunewell --show-completion; true)"
for line in "pred" "plan --no" "status to" "train job.yaml train.lea"; do
    COMP_WORDS=(tunewell $line); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
    _tunewell_completion tunewell; echo "${{COMPREPLY[@]}}"
done"""
    offered = subprocess.check_output(["bash", "-c", script], text=True)
    assert offered.split() == ["predict", "--no-measure", "topics", "train.learning_rate"]
