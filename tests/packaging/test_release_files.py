"""The lock file agrees with pyproject.toml, and the changelog with the version."""

import re
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

import tunewell
from manual import ROOT


def test_the_lock_file_pins_what_development_needs_and_names_no_host_or_path():
    lines = (ROOT / "requirements-dev.txt").read_text().splitlines()
    pins = [re.fullmatch(r"([\w.-]+)==([\w.]+)( ; [^/@]+)?", line) for line in lines[2:]]
    assert all(pins) and "/" not in "".join(lines[:2])
    versions = {pin[1]: pin[2] for pin in pins}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for line in project["dependencies"] + project["optional-dependencies"]["dev"]:
        wanted = Requirement(line)
        version = versions.get(canonicalize_name(wanted.name))
        assert version and version in wanted.specifier, f"{line}: run `python quickstart.py lock`"


def test_the_changelogs_newest_release_is_this_version():
    releases = re.findall(r"^## (\d[\d.]*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert releases[:1] == [tunewell.__version__]
    assert releases == sorted(set(releases), key=Version, reverse=True)
