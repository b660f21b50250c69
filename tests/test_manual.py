"""The manual agrees with the product. The longer tiers run its commands."""

import re
import runpy
import subprocess
import sys

import pytest
import typer.main
import yaml

import manual
import tunewell
from tunewell.cli.commands import app
from tunewell.job import loading

each_page = pytest.mark.parametrize(
    "page", manual.PAGES, ids=lambda page: str(page.relative_to(manual.ROOT))
)


def test_the_reference_is_that_of_the_schema_and_names_every_key():
    written = subprocess.check_output(
        [sys.executable, manual.ROOT / "scripts/reference.py"], text=True
    )
    assert (manual.ROOT / "docs/keys.md").read_text() == written
    for key in loading.known_keys():
        key = re.sub(r"^data[.](eval|test|corpus)[.]", "data.train.", key)
        assert f"`{key.replace('.train.columns.', '.columns.')}`" in written


def test_the_python_reference_is_that_of_the_docstrings():
    written = runpy.run_path(manual.ROOT / "scripts/python_reference.py")["page"]()
    assert (manual.ROOT / "docs/python.md").read_text() == written + "\n"
    assert all(f"`tunewell.{name}`" in written for name in tunewell.__all__)


def test_the_table_from_trainer_names_real_arguments_and_keys():
    import peft
    import transformers
    import trl

    page = (manual.ROOT / "docs/from-trainer.md").read_text()
    for name, text in re.findall(r"## `(\w+)`(.*?)(?=\n## |\Z)", page, re.S):
        settings = next(
            getattr(each, name) for each in (transformers, peft, trl) if hasattr(each, name)
        )
        for arguments, keys in re.findall(r"^\| (`.*?) \| (.*) \|$", text, re.M):
            assert set(re.findall("`(.*?)`", arguments)) <= set(settings.__dataclass_fields__)
            assert set(re.findall("`(.*?)`", keys)) <= set(loading.known_keys())


def test_the_help_groups_every_command():
    printed = manual.run("--help").stdout
    listed = re.findall(r"^  ([a-z]+)  ", printed, re.M)
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)
    assert printed.index("Judge and improve:") < printed.index("  audit ") < printed.index("Use a")


@each_page
def test_commands_parse_and_job_files_load(page):
    for words in manual.commands(page):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("tunewell", words)
    for text in manual.blocks(page, "yaml"):
        assert loading.load(
            None, {"model": "a/b", "data": {"train": "a.csv"}}, yaml.safe_load(text)
        )


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_some_test_follows_each_page_that_has_commands():
    tests = "".join(file.read_text() for file in manual.ROOT.glob("tests/*/test_*.py"))
    for page in manual.PAGES:
        if manual.commands(page) or manual.blocks(page, "python"):
            name = page.relative_to(manual.ROOT)
            assert f'"{name}"' in tests or f'guide("{page.parent.name}")' in tests, name
