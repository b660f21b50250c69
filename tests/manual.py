"""Reads the commands out of the manual and the guides, and runs them in a small form."""

import re
import shlex
import shutil
from pathlib import Path

from typer.testing import CliRunner

from tunewell.cli.commands import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/*.md"))]
ON_A_CPU = ("compute.device=cpu", "compute.precision=fp32")


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    return [text for language, text in found if language in languages]


def commands(page):
    """The words after each `tunewell`, without any redirection."""
    lines = "".join(blocks(page, "sh", "console")).replace("\\\n", "").splitlines()
    lines = [line.removeprefix("$ ").partition(" > ")[0] for line in lines]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tunewell ")]


def run(*words, status=0):
    result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == status, (words, result.output)
    return result


def follow(page, small):
    """Runs a page's commands, each as `small` rewrites its words. Returns what each printed."""
    assert commands(page)
    return [run(*small(words)).stdout for words in commands(page)]


def guide(name):
    """Copies an example into the working folder, and returns its page."""
    shutil.copytree(ROOT / "examples" / name, ".", dirs_exist_ok=True)
    return f"examples/{name}/README.md"


def with_overrides(*overrides):
    return lambda words: [*words, *overrides] if words[0] in ("plan", "train") else words
