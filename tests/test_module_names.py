"""Modules that are named in a string, which no linter follows when a file moves."""

import importlib.util
import re
from pathlib import Path

import tunewell
from tunewell import engines
from tunewell.data.sources.listing import FORMATS

ROOT = Path(__file__).parents[1]
# After -m, or a whole string that is no attribute of the package.
STARTED = re.compile(r"""-m"?,? "?(tunewell[\w.]*\w)|"(tunewell\.[\w.]*\w)["\s]""")
NOT_MODULES = {"tunewell.task", "tunewell.source", "tunewell.source_run_id"}  # MLflow's tags


def named_modules():
    files = [*Path(tunewell.__file__).parent.rglob("*.py"), *ROOT.glob("tests/stored/**/slurm.sh")]
    found = {a or b for file in files for a, b in STARTED.findall(file.read_text())}
    return found - NOT_MODULES


def test_every_module_that_is_started_by_name_exists():
    names = named_modules()
    assert {
        "tunewell.launch.agent",
        "tunewell.launch.slurm.inside",
        "tunewell.launch.ray.driver",
    } <= names
    for name in names:
        spec = importlib.util.find_spec(name)
        assert spec, name
        if spec.submodule_search_locations:
            assert importlib.util.find_spec(f"{name}.__main__"), name


def test_every_module_that_a_table_names_exists():
    names = [f"tunewell.engines.{name}" for name in engines.ENGINES]
    names += [f"tunewell.data.sources.formats.{name}" for name in FORMATS.values()]
    assert [name for name in names if not importlib.util.find_spec(name)] == []
