import json
import shutil
from pathlib import Path

import pytest

import tunewell
from tunewell.runs import records
from tunewell.runs.folder import RunFolder

STORED = Path(__file__).parents[1] / "stored"
TYPES = {each.file_stem: each for each in records.Record.__subclasses__() if hasattr(each, "file_stem")}  # fmt: skip


@pytest.fixture
def folder():
    return RunFolder(shutil.copytree(STORED / "format-1/finished", Path("run").absolute()))


def test_every_stored_record_is_written_back_byte_for_byte(tmp_path):
    files = [file for file in STORED.rglob("*.json") if file.stem in TYPES]
    assert {"status", "setup", "summary", "evaluation", "slurm"} <= {file.stem for file in files}
    for file in files:
        RunFolder(tmp_path).save(TYPES[file.stem].from_dict(json.loads(file.read_text())))
        assert (tmp_path / file.name).read_text() == file.read_text()


def test_a_stored_runs_kind_is_derived_from_its_setup():
    kinds = {run.parent.name: RunFolder(run.parent).kind for run in STORED.rglob("status.json")}
    assert kinds.pop("merged") == "merge" and set(kinds.values()) == {"training"}


def test_a_merge_that_its_cluster_has_yet_to_check_is_a_merge(folder):
    folder.save(records.Setup(merge_order=records.MergeOrder(source="a/b", overrides=[])))
    assert folder.kind == "merge" and not folder.read_setup().is_checked
    assert folder.read("setup") == {"format": 1, "merge_order": {"source": "a/b", "overrides": []}}


def test_unknown_keys_survive_a_rewrite(folder):
    unknown = {"later": {"a": None}, "empty": None}
    folder.write("status", folder.read("status") | unknown)
    folder.write("setup", folder.read("setup") | unknown | {"needs": {"paths": [], "gpus": 2}})
    before = folder.read("setup")
    with folder.owned():
        folder.queue()
    folder.update_setup(hardware={"device": "cpu"})
    assert unknown.items() <= folder.read("status").items()
    assert folder.read("setup") == before | {"hardware": {"device": "cpu"}}


def test_a_new_attempt_drops_the_reason_which_may_be_any_text(folder):
    with folder.owned():
        folder.set_status(state="failed", reason="no file \udcff")
        assert tunewell.status(folder.path)["reason"] == "no file \udcff"
        folder.start_attempt(5)
    assert "reason" not in folder.read("status") and folder.read_status().attempt == 2


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": 1}', '{"format": 1, "state": "failed", "step": "many"}']
)
def test_a_damaged_record_is_named(folder, text):
    (folder.path / "status.json").write_text(text)
    with pytest.raises(tunewell.Refused, match=r"status\.json is damaged or unreadable"):
        tunewell.status(folder.path)


def test_the_api_returns_the_files_own_keys(folder):
    summary = folder.read("summary")
    scores = {key: value for key, value in summary.items() if key.startswith("eval/")}
    expected = {"name": "run", "path": str(folder.path)} | folder.read("status") | scores
    assert list(tunewell.status(folder.path).items()) == list(expected.items())
    assert tunewell.Run(folder.path).summary == summary
    folder.remove(records.Summary)
    assert tunewell.Run(folder.path).summary == {}
