"""Reads LLaMA-Factory's options, the device counts and the Slurm request from a launch script.

A value that can't be known without running the script becomes a "blank": a placeholder such as
<NNODES>, which the user fills in.
"""

import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunewell.errors import Refused
from tunewell.importer.shell import Command, ShellParser
from tunewell.job import slurm_gpus
from tunewell.job.loading import BLANK
from tunewell.job.secrets import is_secret
from tunewell.launch.slurm.script import OWN_OPTIONS

ENTRY = re.compile(
    r"(.*/)?(llamafactory-cli|lmf|(train_bash|train|launcher)\.py|llamafactory\.\w+)"
)
TRAINING_VERBS = ("train", "sft", "dpo", "rm")
OTHER_VERBS = ("export", "merge", "chat", "webchat", "api")
SETUP = ("module", "ml", "source", ".", "conda", "mamba", "micromamba", "eval", "spack")
HARMLESS = ("echo", "printf", "set", "date", "hostname", "nvidia-smi", "mkdir", "ulimit", "pwd")
SHORT_OPTIONS = {
    "p": "partition", "N": "nodes", "t": "time", "A": "account", "q": "qos", "C": "constraint",
    "c": "cpus-per-task", "J": "job-name", "o": "output", "e": "error", "n": "ntasks",
    "G": "gpus", "w": "nodelist", "x": "exclude", "D": "chdir", "d": "dependency",
}  # fmt: skip
# sbatch's options that have a key in the job's `slurm` section.
SLURM_KEYS = {
    "partition": "partition", "account": "account", "qos": "qos", "constraint": "constraint",
    "nodes": "nodes", "cpus-per-task": "cpus_per_node", "mem": "memory", "time": "time",
}  # fmt: skip
# Environment variables with which a script launches its workers. tunewell does that itself.
LAUNCHING = re.compile(
    r"MASTER_\w+|NODE_RANK|NNODES|NPROC_PER_NODE|FORCE_TORCHRUN"
    r"|GPUS_PER_NODE|PATH|PYTHONPATH"
)
CONDA_HOOK = 'eval "$(conda shell.bash hook)"'
_LOADS_CONDA = re.compile(r"conda\.sh|shell\.bash|bashrc|bin/activate")
_SBATCH_OPTION = re.compile(
    r"""(?:--([\w-]+)|-(\w))(?:(?:=|[ \t]*)(?!-)("[^"]*"|'[^']*'|<[^<>]*>|[^\s#]+))?"""
)


@dataclass
class Launch:
    """A LLaMA-Factory run, as its script or YAML file describes it."""

    options: dict[str, Any]
    file: Path | None = None  # a YAML file of further options, which `options` overrides
    folders: list[Path] = field(default_factory=list)  # the targets of the script's `cd` commands
    nodes: str = "1"
    devices: str | None = None  # on each node
    slurm: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # what isn't carried over, and why
    is_v1: bool = False


def read(script: str, origin: str) -> Launch:
    """Reads a shell script's Slurm request, its setup lines and its first training command.

    Args:
        script: The text, which is never run.
        origin: The script's name in error messages.
    """
    launch = Launch({})
    _read_slurm_request(script, launch)
    variables = {"HOME": "~"}
    if launch.slurm:
        variables["SLURM_NNODES"] = variables["SLURM_JOB_NUM_NODES"] = launch.nodes
        if launch.devices:
            variables["SLURM_GPUS_ON_NODE"] = launch.devices

    setup: list[str] = []
    has_training = False
    for command in ShellParser(origin, variables).commands(script):
        name = command.words[0]
        if name in HARMLESS:
            continue
        entries = [index for index, word in enumerate(command.words) if ENTRY.fullmatch(word)]
        if entries and not has_training:
            _read_training(command, entries[0], launch)
            has_training = True
        elif name == "cd" and len(command.words) == 2:
            launch.folders.insert(0, Path(command.words[1]).expanduser())
        elif name in SETUP and not has_training:
            has_conda = any(_LOADS_CONDA.search(line) for line in setup)
            if command.words[:2] == ["conda", "activate"] and not has_conda:
                setup.append(CONDA_HOOK)
            setup.append(_setup_line(command))
        else:
            reason = "only setup lines and the first training are read"
            launch.left_out[f"the command {name}"] = reason
    if not has_training:
        raise Refused(
            f"{origin} has no LLaMA-Factory command, such as `llamafactory-cli train` or "
            "src/train_bash.py. Give the script that holds it, or its YAML file."
        )
    if launch.slurm and setup:
        launch.slurm["setup"] = setup
    elif setup:
        launch.left_out["the setup lines"] = "they are for Slurm jobs; here, run them in your shell"
    return launch


def _setup_line(command: Command) -> str:
    """Return a setup command with the script's variables expanded, as the job lacks them.

    If a variable's value is unknown, return the command as it was written.
    """
    if "$" not in command.text or any(BLANK.search(word) for word in command.words):
        return command.text
    return " ".join(_quote(word) for word in command.words)


def _quote(word: str) -> str:
    if word.startswith("~"):  # The shell expands a tilde only outside quotes.
        return "~" + shlex.quote(word[1:])
    return shlex.quote(word)


def _read_slurm_request(script: str, launch: Launch) -> None:
    options = _sbatch_options(script)
    if not options:
        return
    launch.nodes = str(options.setdefault("nodes", "1"))
    gpus = _gpus_per_node(options)
    if gpus:
        launch.slurm["gpus_per_node"] = gpus
        launch.devices = gpus.rpartition(":")[2]
    # tunewell runs one task on each node, which needs the CPUs of all the script's tasks.
    with suppress(Refused, ValueError, KeyError):  # A count is a placeholder, or is missing.
        tasks = slurm_gpus.tasks_per_node(options)
        options["cpus-per-task"] = str(tasks * int(options["cpus-per-task"]))
    options = slurm_gpus.without_gpus(options)
    options.pop("ntasks-per-node", None)
    options.pop("ntasks", None)

    for name, value in options.items():
        if name in SLURM_KEYS:
            launch.slurm[SLURM_KEYS[name]] = value
        elif name in OWN_OPTIONS or len(name) == 1:
            launch.left_out[f"#SBATCH {name}"] = "tunewell's own script decides this"
        else:
            launch.slurm.setdefault("options", {})[name] = value


def _sbatch_options(script: str) -> dict[str, Any]:
    """Reads the #SBATCH lines, by long name. A flag without a value is True."""
    options: dict[str, Any] = {}
    for line in re.findall(r"^#SBATCH[ \t]+(.*)", script, re.MULTILINE):
        without_comment = re.sub(r"\s#.*", "", line)
        for long, short, value in _SBATCH_OPTION.findall(without_comment):
            name = long or SHORT_OPTIONS.get(short, short)
            options[name] = value.strip("\"'") or True
    return options


def _gpus_per_node(options: dict[str, Any]) -> str | None:
    """Return the GPUs per node that sbatch options request, such as "H100:8", or None.

    If a placeholder in the options hides the number, return a placeholder.
    """
    if slurm_gpus.without_gpus(options) == options:
        return None
    nodes = str(options["nodes"])
    has_blank = BLANK.search(str(options))
    if "gpus" not in options and "ntasks" not in options and not nodes.isdecimal():
        options = options | {"nodes": 1}  # The GPUs per node don't depend on the node count here.
    try:
        gpus = slurm_gpus.requested(options)
    except Refused:
        if not has_blank:
            raise
        return "<GPUs on each node>"
    return str(gpus) if gpus else None


def _read_training(command: Command, entry: int, launch: Launch) -> None:
    """Copy a training command's options, environment and device counts into `launch`.

    `command.words[entry]` is LLaMA-Factory's entry point, such as `llamafactory-cli`.
    """
    _read_launcher(command.words[:entry], command.env, launch)
    for name, value in command.env.items():
        if is_secret(name, value):
            launch.left_out[name] = "a secret stays out of job files; export it in your shell"
        elif LAUNCHING.fullmatch(name) or "<result of a command>" in value:
            launch.left_out[name] = "tunewell launches the workers itself"
        else:
            launch.env[name] = value

    words = command.words[entry + 1 :]
    verb = words.pop(0) if words and words[0] in (*TRAINING_VERBS, *OTHER_VERBS) else None
    if words and re.search(r"\.(ya?ml|json)$", words[0]):
        launch.file = Path(words[0])
        launch.options = dict(word.split("=", 1) for word in words[1:] if "=" in word)
    else:
        launch.options = _options(words)
    if not launch.options and not launch.file:
        start = " ".join(command.words[entry : entry + 2])
        raise Refused(f"`{start}` trains nothing. Give a training script.")
    if verb in OTHER_VERBS:
        launch.options["do_train"] = "false"
    elif verb == "train" and not launch.file:
        launch.options.setdefault("stage", "sft")  # LLaMA-Factory's default
    elif verb not in (None, "train"):  # v1's commands
        launch.options["stage"] = verb


def _read_launcher(words: list[str], env: dict[str, str], launch: Launch) -> None:
    """Reads the nodes and devices from the options of torchrun, deepspeed or accelerate."""
    options = {name.replace("-", "_"): value for name, value in _options(words).items()}
    if "hostfile" in options:
        launch.left_out["hostfile"] = "Slurm or torchrun names the nodes; check the batch size"

    nodes = [options.get(name) for name in ("nnodes", "num_nodes", "num_machines")]
    nodes.append(env.get("NNODES"))
    if launch.slurm:
        nodes.append(launch.nodes)
    launch.nodes = _first_number(nodes) or "1"

    counts: list[str | None] = []
    total = options.get("num_processes", "")
    if total.isdecimal() and launch.nodes.isdecimal():
        counts.append(str(int(total) // max(1, int(launch.nodes))))
    counts += [options.get("nproc_per_node"), options.get("num_gpus"), env.get("NPROC_PER_NODE")]
    visible = env.get("CUDA_VISIBLE_DEVICES") or options.get("include", "").partition(":")[2]
    if visible and not BLANK.search(visible):
        counts.append(str(len(visible.split(","))))
    counts.append(launch.devices)
    launch.devices = _first_number([count for count in counts if count not in ("gpu", "auto")])


def _first_number(values: list[str | None]) -> str | None:
    """Return the first value that is a number, or else the first placeholder, as <NNODES>."""
    filled = [value for value in values if value]
    numbers = [value for value in filled if value.isdecimal()]
    return next(iter(numbers + filled), None)


def _options(words: list[str]) -> dict[str, str]:
    """Reads `--name value`, `--name=value`, and a bare `--name` as "true"."""
    options: dict[str, str] = {}
    awaiting_value = None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            if equals:
                options[name] = value
                awaiting_value = None
            else:
                options[name] = "true"
                awaiting_value = name
        elif awaiting_value:
            options[awaiting_value] = word
            awaiting_value = None
    return options
