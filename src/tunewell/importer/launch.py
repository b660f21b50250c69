"""What a launch script says: LLaMA-Factory's options, the devices, and the Slurm request."""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunewell.errors import Refused
from tunewell.importer.shell import Command, Reader
from tunewell.job.loading import BLANK
from tunewell.job.secrets import is_secret
from tunewell.launch.slurm.script import OWN_OPTIONS

ENTRY = re.compile(
    r"(.*/)?(llamafactory-cli|lmf|(train_bash|train|launcher)\.py|llamafactory\.\w+)"
)
SETUP = ("module", "ml", "source", ".", "conda", "mamba", "micromamba", "eval", "spack")
HARMLESS = ("echo", "printf", "set", "date", "hostname", "nvidia-smi", "mkdir", "ulimit", "pwd")
SHORT = {"p": "partition", "N": "nodes", "t": "time", "A": "account", "q": "qos", "C": "constraint",
         "c": "cpus-per-task", "J": "job-name", "o": "output", "e": "error", "n": "ntasks",
         "G": "gpus", "w": "nodelist", "x": "exclude", "D": "chdir", "d": "dependency"}  # fmt: skip
KEYS = {"partition": "partition", "account": "account", "qos": "qos", "constraint": "constraint",
        "nodes": "nodes", "cpus-per-task": "cpus_per_node", "mem": "memory",
        "time": "time"}  # fmt: skip
# Variables by which the script did what the launcher now does.
LAUNCHING = re.compile(
    r"MASTER_\w+|NODE_RANK|NNODES|NPROC_PER_NODE|FORCE_TORCHRUN"
    r"|GPUS_PER_NODE|PATH|PYTHONPATH"
)
CONDA_HOOK = 'eval "$(conda shell.bash hook)"'


@dataclass
class Launch:
    options: dict[str, Any]
    file: Path | None = None  # of further options, which those above override
    folders: list[Path] = field(default_factory=list)  # from which its paths may start
    nodes: str = "1"
    devices: str | None = None  # on each node
    slurm: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)  # what isn't carried over, and why


def read(script: str, origin: str) -> Launch:
    launch = Launch({})
    _request(script, launch)
    known = {"HOME": "~"}
    if launch.slurm:
        known |= dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), launch.nodes)
        known |= {"SLURM_GPUS_ON_NODE": launch.devices} if launch.devices else {}
    setup: list[str] = []
    found = False
    for command in Reader(origin, known).commands(script):
        name = command.words[0]
        entry = next((i for i, word in enumerate(command.words) if ENTRY.fullmatch(word)), None)
        if entry is not None and not found and name not in HARMLESS:
            _training(command, entry, launch)
            found = True
        elif name == "cd" and len(command.words) == 2:
            launch.folders.insert(0, Path(command.words[1]).expanduser())
        elif name in SETUP and not found:
            hooked = any(
                re.search(r"conda\.sh|shell\.bash|bashrc|bin/activate", line) for line in setup
            )
            setup += [CONDA_HOOK] * (command.words[:2] == ["conda", "activate"] and not hooked)
            setup.append(_line(command))
        elif name not in HARMLESS:
            launch.left[f"the command {name}"] = "only setup lines and the first training are read"
    if not found:
        raise Refused(
            f"{origin} has no LLaMA-Factory command, such as `llamafactory-cli train` or "
            "src/train_bash.py. Give the script that holds it, or its YAML file."
        )
    if launch.slurm and setup:
        launch.slurm["setup"] = setup
    elif setup:
        launch.left["the setup lines"] = "they are for Slurm jobs; here, run them in your shell"
    return launch


def _line(command: Command) -> str:
    """With the script's own variables filled in, since the job file doesn't have them."""
    if "$" not in command.text or any(BLANK.search(word) for word in command.words):
        return command.text
    return " ".join(
        "~" * w.startswith("~") + shlex.quote(w.removeprefix("~")) for w in command.words
    )


def _request(script: str, launch: Launch) -> None:
    asked: dict[str, Any] = {}
    for line in re.findall(r"^#SBATCH[ \t]+(.*)", script, re.MULTILINE):
        flags = r"""(?:--([\w-]+)|-(\w))(?:(?:=|[ \t]*)(?!-)("[^"]*"|'[^']*'|<[^<>]*>|[^\s#]+))?"""
        for long, short, value in re.findall(flags, re.sub(r"\s#.*", "", line)):
            asked[long or SHORT.get(short, short)] = value.strip("\"'") or True
    if not asked:
        return
    tasks = str(asked.pop("ntasks-per-node", "1"))
    gres = str(asked.pop("gres", "")).split(",")
    gpus = asked.pop("gpus-per-node", None) or next(
        (g[4:] or "1" for g in gres if g[:3] == "gpu"), None
    )
    launch.nodes = str(asked.setdefault("nodes", "1"))
    if "gpus" in asked and launch.nodes == "1":
        gpus = asked.pop("gpus")
    if gpus:
        launch.slurm["gpus_per_node"], launch.devices = gpus, gpus.rpartition(":")[2]
    if others := [each for each in gres if each and not each.startswith("gpu")]:
        asked["gres"] = ",".join(others)
    if tasks.isdecimal() and str(asked.get("cpus-per-task")).isdecimal():
        asked["cpus-per-task"] = str(int(tasks) * int(asked["cpus-per-task"]))
    for name, value in asked.items():
        if name in KEYS:
            launch.slurm[KEYS[name]] = value
        elif name in OWN_OPTIONS or len(name) == 1:
            launch.left[f"#SBATCH {name}"] = "tunewell's own script decides this"
        else:
            launch.slurm.setdefault("options", {})[name] = value


def _training(command: Command, entry: int, launch: Launch) -> None:
    launcher, env = _options(command.words[:entry]), command.env
    launcher = {name.replace("-", "_"): value for name, value in launcher.items()}
    visible = env.get("CUDA_VISIBLE_DEVICES") or str(launcher.get("include", "")).partition(":")[2]
    counts = [launcher.get("nproc_per_node"), launcher.get("num_gpus"), env.get("NPROC_PER_NODE")]
    listed = str(visible.count(",") + 1) if visible and not BLANK.search(visible) else None
    counts += [listed, launch.devices]
    nodes = [launcher.get(key) for key in ("nnodes", "num_nodes", "num_machines")]
    launch.nodes = (
        _plainest([*nodes, env.get("NNODES"), *([launch.nodes] if launch.slurm else [])]) or "1"
    )
    if str(total := launcher.get("num_processes")).isdecimal() and launch.nodes.isdecimal():
        counts.insert(0, str(int(str(total)) // max(1, int(launch.nodes))))
    launch.devices = _plainest([count for count in counts if count not in ("gpu", "auto")])
    if "hostfile" in launcher:
        launch.left["hostfile"] = "Slurm or torchrun names the nodes; check the batch size"
    for name, value in env.items():
        if is_secret(name, value):
            launch.left[name] = "a secret stays out of job files; export it in your shell"
        elif LAUNCHING.fullmatch(name) or "<result of a command>" in value:
            launch.left[name] = "tunewell launches the workers itself"
        else:
            launch.env[name] = value
    words = command.words[entry + 1 :]
    words = words[1:] if words[:1] == ["train"] else words
    if words and re.search(r"\.(ya?ml|json)$", words[0]):
        launch.file = Path(words[0])
        launch.options = dict(word.split("=", 1) for word in words[1:] if "=" in word)
    else:
        launch.options = _options(words)
    if not launch.options and not launch.file:
        raise Refused(
            f"`{' '.join(command.words[entry:][:2])}` trains nothing. Give a training script."
        )


def _plainest(values: list[Any]) -> str | None:
    """The first that is a number, or else a blank."""
    given = [str(value) for value in values if value]
    return next((value for value in given if value.isdecimal()), given[0] if given else None)


def _options(words: list[str]) -> dict[str, str]:
    options: dict[str, str] = {}
    open_name = None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            options[name], open_name = value if equals else "true", None if equals else name
        elif open_name:
            options[open_name], open_name = word, None
    return options
