"""What the command leaves for Python's exit."""

import subprocess
import sys

import pytest

PROGRAM = """
import atexit, gc, sys
from tunewell.cli import main
atexit.register(lambda: print("frozen" if gc.get_freeze_count() > before else "collected"))
before = gc.get_freeze_count()
bound_function = type("nb_func", (), {"__module__": sys.argv.pop()})
sys.argv.append("--help")
main()
"""


@pytest.mark.parametrize(("binder", "ending"), [("nanobind", "collected"), ("other", "frozen")])
def test_objects_are_collected_at_exit_if_nanobind_would_list_them_as_leaks(binder, ending):
    done = subprocess.run([sys.executable, "-c", PROGRAM, binder], capture_output=True, text=True)
    assert done.stdout.split()[-1] == ending
