"""An export replaces an earlier one's files, and touches no others."""

import json
from pathlib import Path

import pytest

from tunewell.errors import Refused
from tunewell.workflows.export.destination import RECORD, draft_of, require_free


def fill(draft, **files):
    for name, text in files.items():
        (draft / name).write_text(text)
    (draft / RECORD).write_text(json.dumps({"files": list(files)}))


def contents(folder):
    return {file.name: file.read_text() for file in folder.iterdir() if file.name != RECORD}


@pytest.fixture
def to():
    folder = Path("exports", "out").absolute()
    with draft_of(folder) as draft:
        fill(draft, model="old", stale="old")
    return folder


def test_a_file_that_is_added_during_an_export_is_kept(to):
    with draft_of(to) as draft:
        fill(draft, model="new")
        (to / "notes").write_text("mine")
    assert contents(to) == {"model": "new", "notes": "mine"}
    assert list(to.parent.iterdir()) == [to]


def test_a_file_that_is_added_under_an_exported_name_is_not_overwritten(to):
    with pytest.raises(Refused, match="'extra' appeared"), draft_of(to) as draft:
        fill(draft, model="new", extra="new")
        (to / "extra").write_text("mine")
    assert contents(to) == {"model": "old", "stale": "old", "extra": "mine"}


def test_an_exported_file_that_the_user_has_edited_is_not_replaced(to):
    require_free(to)
    with pytest.raises(Refused, match="'model'"), draft_of(to) as draft:
        fill(draft, model="new")
        (to / "model").write_text("mine")
    with pytest.raises(Refused, match="has changed since it was exported"):
        require_free(to)
    assert contents(to) == {"model": "mine", "stale": "old"}


def test_a_second_export_to_the_same_folder_is_refused_and_the_first_succeeds(to):
    with draft_of(to) as draft:
        fill(draft, model="first")
        with pytest.raises(Refused, match="another export is writing"), draft_of(to):
            pass
    assert contents(to) == {"model": "first"}
