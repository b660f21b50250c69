"""Builds the Slurm batch script, as a pure function of the job and a few paths."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from tunewell.errors import Refused, quoted
from tunewell.job.schema import Job, Slurm
from tunewell.job.slurm_gpus import GPU_OPTIONS, gpus_of, without_gpus
from tunewell.job.values import seconds_of, slurm_seconds

CPUS_PER_WORKER = 4
# Options that the script relies on, with the key that sets each, if any.
OWN_OPTIONS = {
    "job-name": "name",
    "nodes": "slurm.nodes",
    "time": "slurm.time",
    "signal": "slurm.save_ahead",
    "cpus-per-task": "slurm.cpus_per_node",
    "no-requeue": "slurm.requeues",
    "ntasks": "slurm.nodes",
    "ntasks-per-node": "compute.workers",
    "output": None,
    "error": None,
    "open-mode": None,
    "wrap": None,
    "array": None,
    "wait": None,
}
OWN_SRUN_OPTIONS = (
    "nodes", "ntasks", "ntasks-per-node", "cpus-per-task", "kill-on-bad-exit", "wait", "output",
    "error", "container-image", "container-mounts",
)  # fmt: skip
_BODY = """\
inside=("$python" -P -m tunewell.launch.slurm.inside)
log_start=$(wc -c < "$run/log.txt") || log_start=0

# However this script ends, the run's state is recorded, and an unfinished run is requeued.
stage='starting'
finish() {
    "${inside[@]}" end "$run" "$1" "$stage" "$requeues" "$log_start" ||
        echo "The job failed at $stage, with exit status $1, and its Python could not record that."
}
trap 'finish "$?"' EXIT
# Slurm sends USR2 ahead of the time limit. The workers then save and stop.
trap '"${inside[@]}" warn "$run" "$save_ahead" &' USR2
went_well() { [ "$1" = 0 ] || exit "$1"; }
{setup}
stage='starting'
trap 'touch "$run/.interrupt"' TERM
port=$("${inside[@]}" begin "$run" "$requeues" "$log_start")
ulimit -l "$(ulimit -H -l)"
{exports}

stage='the check of each node'
srun=(srun --ntasks-per-node=1 --cpus-per-task={cpus} --propagate=NONE --export=ALL{srun_options})
{node_python}
"${srun[@]}" "${node_python[@]}" -P -m tunewell.launch.slurm.inside check "$run"

stage='training'
"${srun[@]}" --kill-on-bad-exit=0 --wait=30 \\
    "${node_python[@]}" -P -m tunewell.launch.agent {workers} "$run" {overrides}-- \\
    --nnodes="$SLURM_JOB_NUM_NODES" --rdzv-id="$SLURM_JOB_ID" \\
    --rdzv-backend=c10d --rdzv-endpoint="$(hostname):$port" &
step=$!
# A signal ends `wait`, but not the step.
while kill -0 "$step" 2> /dev/null; do wait "$step" || true; done
wait "$step"
"""


def workers_of(job: Job) -> int:
    """Returns how many workers each node runs: by default, one for each GPU."""
    assert job.slurm
    if isinstance(job.compute.workers, int):
        return job.compute.workers
    if job.compute.device == "cpu":
        return 1
    return gpus_of(job.slurm).number or 1


def cpus_asked(slurm: Slurm) -> int | None:
    """Return the number of CPUs per node that the job requests, or None if it doesn't say."""
    per_gpu = str(slurm.options.get("cpus-per-gpu", ""))
    if not slurm.cpus_per_node and per_gpu.isdecimal():
        return int(per_gpu) * gpus_of(slurm).number
    return slurm.cpus_per_node


def save_ahead(slurm: Slurm) -> int:
    """Return how many seconds before Slurm's time limit the run should save and stop."""
    if slurm.save_ahead:
        return round(seconds_of(slurm.save_ahead))
    if not slurm.time:
        return 120
    return round(min(900, max(15, slurm_seconds(slurm.time) / 20)))


def options(job: Job, folder: Path) -> dict[str, str | bool]:
    """Returns sbatch's options by their long names. True stands for one without a value."""
    slurm = job.slurm
    assert slurm
    _refuse_reserved_options(slurm)
    gpus = gpus_of(slurm)
    further = without_gpus(slurm.options)
    further.pop("cpus-per-gpu", None)  # sbatch refuses it together with --cpus-per-task.
    # GPUs are always requested per node. Some sites accept only one of --gres and --gpus-per-node.
    is_gres = not set(GPU_OPTIONS) & set(slurm.options)
    gres = f"gpu:{gpus}" if gpus.number and is_gres else None
    values = {
        "job-name": folder.name,
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "constraint": slurm.constraint,
        "nodes": slurm.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": cpus_asked(slurm) or CPUS_PER_WORKER * workers_of(job),
        "gres": gres,
        "gpus-per-node": gpus if gpus.number and not is_gres else None,
        "mem": slurm.memory,
        "time": slurm.time,
        "output": str(folder / "log.txt").replace("%", "%%"),
        "open-mode": "append",
        "signal": f"B:USR2@{save_ahead(slurm)}",
        "requeue": True,
        "propagate": "NONE",  # or the job would inherit the login node's limit on locked memory
        "export": "ALL",  # This passes the access tokens on to the job.
        **further,
    }
    if gres and "gres" in further:
        values["gres"] = f"{gres},{further['gres']}"

    chosen: dict[str, str | bool] = {}
    for name, value in values.items():
        if value is True:
            chosen[name] = True
        elif value is not None and value is not False:
            chosen[name] = str(value)
    return chosen


def _refuse_reserved_options(slurm: Slurm) -> None:
    reserved = [name for name in slurm.options if name in OWN_OPTIONS]
    if reserved:
        job_key = OWN_OPTIONS[reserved[0]]
        fix = f"Set {job_key} instead" if job_key else "Remove it"
        raise Refused(f"slurm.options.{reserved[0]} is the script's own to set. {fix}.")
    reserved = [name for name in slurm.srun_options or () if name in OWN_SRUN_OPTIONS]
    if reserved:
        raise Refused(f"slurm.srun_options.{reserved[0]} is the script's own to set. Remove it.")


def render(
    job: Job, folder: Path, python: str, exports: Mapping[str, str], overrides: Sequence[str] = ()
) -> str:
    """Returns the text of slurm.sh.

    Args:
        job: A job with a `slurm` section.
        folder: The run's path.
        python: The interpreter's path on the nodes.
        exports: Environment variables. The job's `env` overrides them.
        overrides: `key=value` changes to the stored job, for a run that is resumed.
    """
    assert job.slurm
    sbatch_options = options(job, folder)
    setup = ""
    for number, line in enumerate(job.slurm.setup, 1):
        stage = shlex.quote(f"slurm.setup line {number}")
        setup += f"\nstage={stage}\n{line}\nwent_well $?\n"
    env = dict(exports) | job.env
    fields = {
        "setup": setup,
        "exports": "\n".join(f"export {name}={_quote(value)}" for name, value in env.items()),
        "cpus": sbatch_options["cpus-per-task"],
        "srun_options": _srun_options(job.slurm),
        "node_python": _node_python(job.slurm, list(env)),
        "workers": workers_of(job),
        "overrides": "".join(f"{_quote(word)} " for word in overrides),
    }
    # Substitute in one pass, so that braces in the user's text are not taken for a field.
    body = re.sub(r"\{(\w+)\}", lambda match: str(fields[match[1]]), _BODY)
    head = [
        "#!/bin/bash -l",
        *(_directive(name, value) for name, value in sbatch_options.items()),
        "# shellcheck disable=SC1090,SC1091,SC2016,SC2317",
        "# Trains the run below, or goes on with it. An edited copy can be given to sbatch.",
        "set -e",
        f"run={_quote(str(folder))}",
        f"python={_quote(python)}",
        f"requeues={job.slurm.requeues}",
        f"save_ahead={save_ahead(job.slurm)}",
    ]
    return "\n".join([*head, body])


def _srun_options(slurm: Slurm) -> str:
    words = []
    for name, value in (slurm.srun_options or {}).items():
        if value is not False:
            words.append(f"--{name}" if value is True else f"--{name}={value}")
    return "".join(f" {_quote(word)}" for word in words)


def _node_python(slurm: Slurm, exported: list[str]) -> str:
    """Return the shell lines that define `node_python`, the command that starts Python on a node.

    If the job has a container, Python is started inside it.
    """
    container = slurm.container
    if container is None:
        return 'node_python=("$python")'
    image = _quote(container.image)
    python = _quote(container.python)
    further = "".join(f" {_quote(mount)}" for mount in container.mounts or ())
    lines = [f'mounts=$("${{inside[@]}}" mounts "$run"{further})']
    if container.runtime == "pyxis":
        lines += [
            f'srun+=(--container-image={image} --container-mounts="$mounts")',
            # Under a name, the image is unpacked once for both steps.
            'srun+=(--container-name="tunewell-$SLURM_JOB_ID" --container-workdir="$run")',
            f'srun+=("--container-env={",".join(exported)}")',  # or the image's values would win
            f"node_python=({python})",
        ]
    else:
        gpus = " --nv" if gpus_of(slurm).number else ""
        start = f'{container.runtime} exec{gpus} --pwd "$run" --bind "$mounts"'
        lines.append(f"node_python=({start} {image} {python})")
    return "\n".join(lines)


def _quote(text: str) -> str:
    """Quote text for bash on one line, so that sbatch can't read part of it as a directive."""
    if text.isprintable():
        return shlex.quote(text)
    escaped = "".join(f"\\x{byte:02x}" for byte in text.encode(errors="surrogateescape"))
    return f"$'{escaped}'"


def _directive(name: str, value: str | bool) -> str:
    if isinstance(value, bool):
        return f"#SBATCH --{name}"
    if not value.isprintable() or re.search(r'["\\]', value):
        raise Refused(
            f"Slurm's --{name} can't be {quoted(value)}: sbatch would misread a line break, "
            "a double quote or a backslash. Choose a value without them."
        )
    if re.fullmatch(r"[\w@%+=:,./-]+", value, re.ASCII):
        return f"#SBATCH --{name}={value}"
    return f'#SBATCH --{name}="{value}"'
