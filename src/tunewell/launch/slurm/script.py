"""The batch script, as a pure function of the job and a few paths."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from tunewell.errors import Refused, quoted
from tunewell.job.schema import Job, Slurm
from tunewell.job.values import seconds_of, slurm_seconds

CPUS_PER_WORKER = 4
# Options that the script relies on, with the key that sets each, if any.
OWN_OPTIONS = {
    "job-name": "name", "nodes": "slurm.nodes", "time": "slurm.time", "signal": "slurm.save_ahead",
    "cpus-per-task": "slurm.cpus_per_node", "no-requeue": "slurm.requeues", "ntasks": "slurm.nodes",
    "ntasks-per-node": "compute.workers", "output": None, "error": None, "open-mode": None,
    "wrap": None, "array": None, "wait": None,
}  # fmt: skip
_BODY = """\
inside=("$python" -P -m tunewell.launch.slurm.inside)

# However this script ends, the run's state is recorded, and an unfinished run is requeued.
stage='starting'
trap '"${inside[@]}" end "$run" "$?" "$stage" "$requeues"' EXIT
# Slurm sends USR2 ahead of the time limit. The workers then save and stop.
trap '"${inside[@]}" warn "$run" "$save_ahead" &' USR2
trap 'touch "$run/.interrupt"' TERM
port=$("${inside[@]}" begin "$run" "$requeues")
went_well() { [ "$1" = 0 ] || exit "$1"; }
{setup}
ulimit -l "$(ulimit -H -l)"
{exports}

stage='the check of each node'
on_each_node=(srun --ntasks-per-node=1 --cpus-per-task={cpus} --propagate=NONE --export=ALL)
"${on_each_node[@]}" "${inside[@]}" check "$run"

stage='training'
"${on_each_node[@]}" --kill-on-bad-exit=0 --wait=30 \\
    "$python" -P -m tunewell.launch.agent {workers} "$run" {overrides}-- \\
    --nnodes="$SLURM_JOB_NUM_NODES" --rdzv-id="$SLURM_JOB_ID" \\
    --rdzv-backend=c10d --rdzv-endpoint="$(hostname):$port" &
step=$!
# A signal ends `wait`, but not the step.
while kill -0 "$step" 2> /dev/null; do wait "$step" || true; done
wait "$step"
"""


def gpus_of(slurm: Slurm) -> tuple[str | None, int]:
    """Their type, and how many on each node."""
    kind, _, count = (slurm.gpus_per_node or "0").rpartition(":")
    return kind or None, int(count)


def workers_of(job: Job) -> int:
    assert job.slurm
    gpus = 0 if job.compute.device == "cpu" else gpus_of(job.slurm)[1]
    return job.compute.workers if isinstance(job.compute.workers, int) else gpus or 1


def save_ahead(slurm: Slurm) -> int:
    """Seconds before the time limit at which the run stops."""
    if slurm.save_ahead:
        return round(seconds_of(slurm.save_ahead))
    return round(min(900, max(15, slurm_seconds(slurm.time) / 20))) if slurm.time else 120


def options(job: Job, folder: Path) -> dict[str, str | bool]:
    slurm = job.slurm
    assert slurm
    for name in slurm.options.keys() & OWN_OPTIONS.keys():
        fix = f"Set {key} instead" if (key := OWN_OPTIONS[name]) else "Remove it"
        raise Refused(f"slurm.options.{name} is the script's own to set. {fix}.")
    cpus = slurm.cpus_per_node or CPUS_PER_WORKER * workers_of(job)
    own = {
        "job-name": folder.name,
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "constraint": slurm.constraint,
        "nodes": slurm.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": cpus,
        "gres": f"gpu:{slurm.gpus_per_node}" if gpus_of(slurm)[1] else None,
        "mem": slurm.memory,
        "time": slurm.time,
        "output": str(folder / "log.txt").replace("%", "%%"),
        "open-mode": "append",
        "signal": f"B:USR2@{save_ahead(slurm)}",
        "requeue": True,
        "propagate": "NONE",  # or the job would inherit the login node's limit on locked memory
    }
    further = dict(slurm.options)
    if own["gres"] and "gres" in further:
        further["gres"] = f"{own['gres']},{further['gres']}"
    every = (own | further).items()
    return {k: v if v is True else str(v) for k, v in every if v is not None and v is not False}


def render(
    job: Job, folder: Path, python: str, exports: Mapping[str, str], overrides: Sequence[str] = ()
) -> str:
    assert job.slurm
    chosen = options(job, folder)
    setup = "".join(
        f"\nstage={shlex.quote(f'slurm.setup line {number}')}\n{line}\nwent_well $?\n"
        for number, line in enumerate(job.slurm.setup, 1)
    )
    values = {
        "setup": setup,
        "exports": "\n".join(
            f"export {k}={_word(v)}" for k, v in (dict(exports) | job.env).items()
        ),
        "cpus": chosen["cpus-per-task"],
        "workers": workers_of(job),
        "overrides": "".join(f"{_word(word)} " for word in overrides),
    }
    # In one pass, so that nothing of the user's is taken for a field.
    body = re.sub(r"\{(\w+)\}", lambda field: str(values[field[1]]), _BODY)
    head = [
        "#!/bin/bash -l",
        *(_directive(name, value) for name, value in chosen.items()),
        "# shellcheck disable=SC1090,SC1091,SC2016,SC2317",
        "# Trains the run below, or goes on with it. An edited copy can be given to sbatch.",
        "set -e",
        f"run={_word(str(folder))}",
        f"python={_word(python)}",
        f"requeues={job.slurm.requeues}",
        f"save_ahead={save_ahead(job.slurm)}",
    ]
    return "\n".join([*head, body])


def _word(text: str) -> str:
    """On one line, since sbatch looks at every line that starts like a directive."""
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in text.encode(errors="surrogateescape")) + "'"


def _directive(name: str, value: str | bool) -> str:
    if isinstance(value, bool):
        return f"#SBATCH --{name}"
    if not value.isprintable() or re.search(r'["\\]', value):
        raise Refused(
            f"Slurm's --{name} can't be {quoted(value)}: sbatch would misread a line break, "
            "a double quote or a backslash. Choose a value without them."
        )
    plain = re.fullmatch(r"[\w@%+=:,./-]+", value, re.ASCII)
    return f"#SBATCH --{name}={value}" if plain else f'#SBATCH --{name}="{value}"'
