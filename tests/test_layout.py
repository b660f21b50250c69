"""The shape of the source tree. `lint-imports` checks the order of its layers."""

from collections import Counter
from graphlib import TopologicalSorter

import grimp

from manual import ROOT

MAX_MODULES = 20


def test_no_folder_has_more_than_twenty_modules():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("tests/**/*.py")]
    counts = Counter(file.parent for file in files if file.name != "__init__.py")
    assert {str(folder): count for folder, count in counts.items() if count > MAX_MODULES} == {}


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions count, and so do those that only a type checker follows."""
    graph = grimp.build_graph("tunewell", cache_dir=None)
    imports = {
        module: graph.find_modules_directly_imported_by(module) - {module}
        for module in graph.modules
    }
    order = list(TopologicalSorter(imports).static_order())  # a CycleError lists the modules
    assert "tunewell.cli" in order
