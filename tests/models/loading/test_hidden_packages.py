import importlib
import sys
from importlib.util import find_spec

import pytest

from tunewell.models.loading.hidden_packages import hidden_package


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_hidden_package_can_not_be_found_until_the_context_ends(is_imported, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    earlier = importlib.import_module("colorsys") if is_imported else None
    with pytest.raises(ImportError), hidden_package("colorsys"):
        assert find_spec("colorsys") is None
        importlib.import_module("colorsys")
    assert sys.modules.get("colorsys") is earlier and find_spec("colorsys")
