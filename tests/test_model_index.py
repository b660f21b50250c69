import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import transformers
from transformers.utils.import_utils import define_import_structure

from tunewell import model_index

COUNT_SCANS = """
import sys
from tunewell import late_imports
late_imports.install()
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
from transformers import BertConfig
print(sum(path.endswith("modeling_gpt2.py") for path in opened))
"""


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEWELL_CACHE", str(tmp_path / "cache"))
    folder = tmp_path / "transformers/models"
    (folder / "toy").mkdir(parents=True)
    (folder / "toy/modeling_toy.py").write_text('__all__ = ["Toy"]\n')
    return folder


def names_in_a_new_process(folder):
    model_index._fingerprint.cache_clear()
    transformers.utils.import_utils.create_import_structure_from_path.cache_clear()
    index = model_index.cached(define_import_structure.__wrapped__)(folder)
    return index[frozenset({"torch"})]["toy.modeling_toy"]


def test_the_cached_index_is_the_one_that_transformers_makes(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEWELL_CACHE", str(tmp_path))
    folder = Path(transformers.__file__).with_name("models")
    scan = Mock(wraps=define_import_structure)
    look_up = model_index.cached(scan)
    for path, prefix in ((folder, "other"), (str(folder / "__init__.py"), None)):
        assert look_up(path, prefix=prefix) == define_import_structure(path, prefix)
    assert scan.call_count == 1


def test_an_edited_model_is_scanned_again(models):
    assert names_in_a_new_process(models) == {"Toy"}
    (models / "toy/modeling_toy.py").write_text('__all__ = ["Toy", "ToyHead"]\n')
    assert names_in_a_new_process(models) == {"Toy", "ToyHead"}


def test_a_cache_that_is_cut_short_or_cannot_be_written_does_no_harm(models, tmp_path, monkeypatch):
    names_in_a_new_process(models)
    (file,) = tmp_path.glob("cache/machines/*")
    file.write_text(file.read_text()[:10])
    assert names_in_a_new_process(models) == {"Toy"}
    monkeypatch.setenv("TUNEWELL_CACHE", str(file))  # which is no folder
    assert names_in_a_new_process(models) == {"Toy"}


def test_a_second_command_reads_no_other_models_source(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEWELL_CACHE", str(tmp_path))
    command = [sys.executable, "-c", COUNT_SCANS]
    assert [int(subprocess.check_output(command)) for _ in range(2)] == [1, 0]
