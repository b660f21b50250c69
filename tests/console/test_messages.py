"""Messages reach standard error once, or wherever a host program sends them."""

import subprocess
import sys
from pathlib import Path

import pytest

from tunewell import console

IMPORT = "from tunewell import console\n"
SPEAK = """
with console.transcribed() as transcript:
    transcript.attach(Path("log.txt"))
    console.say("100% read")
    console.warn("a row has \\x1b")
"""
BOTH = "100% read\nWarning: a row has \\x1b\n"
# What a host program does, and what standard error and standard output then show.
HOSTS = {
    "nothing": ("", BOTH, ""),
    "basicConfig": ("logging.basicConfig(level=logging.INFO)", BOTH, ""),
    "warnings only": ("logger.setLevel(logging.WARNING)", "Warning: a row has \\x1b\n", ""),
    "silence": ("logger.setLevel(logging.ERROR)", "", ""),
    "a handler": (
        "logger.handlers = [logging.StreamHandler(sys.stdout)]",
        "",
        "100% read\na row has \\x1b\n",
    ),
    "the root's handlers": (
        "logging.basicConfig(); logger.handlers = [logging.NullHandler()]; logger.propagate = True",
        "INFO:tunewell:100% read\nWARNING:tunewell:a row has \\x1b\n",
        "",
    ),
}


@pytest.mark.parametrize("imported_first", [False, True])
@pytest.mark.parametrize("host", HOSTS)
def test_a_host_routes_or_silences_messages_and_the_log_keeps_them(host, imported_first):
    setup, stderr, stdout = HOSTS[host]
    program = (
        "import logging, sys; from pathlib import Path; logger = logging.getLogger('tunewell')\n"
    )
    program += f"{IMPORT}{setup}\n" if imported_first else f"{setup}\n{IMPORT}"
    done = subprocess.run([sys.executable, "-c", program + SPEAK], capture_output=True, text=True)
    assert (done.stderr, done.stdout) == (stderr, stdout)
    assert Path("log.txt").read_text() == BOTH


def test_a_muted_worker_shows_logs_and_relays_nothing(capsys):
    with console.relayed(Path("relay")), console.transcribed() as transcript, console.muted():
        transcript.attach(Path("log.txt"))
        console.warn("a")
        with console.Bar("Training", 2, first_line=True) as bar:
            bar.show(1, "step 1")
    assert capsys.readouterr().err == Path("log.txt").read_text() == Path("relay").read_text() == ""


def test_a_launcher_shows_once_what_its_worker_relays_and_logs(capsys):
    with console.transcribed() as transcript:
        transcript.attach(Path("log.txt"))
        with console.relayed(Path("relay")):
            console.say("a")
            with console.Bar("Training", 2, first_line=True) as bar:
                bar.show(1, "step 1")
            console.warn("b")
        assert capsys.readouterr().err == ""
        with console.Replay(Path("relay")):
            pass
    shown = capsys.readouterr().err
    assert shown == Path("log.txt").read_text() == "a\nTraining: step 1\nWarning: b\n"
