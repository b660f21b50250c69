"""Checks a request against the cluster, and hands a run's script to sbatch."""

import sys
from collections.abc import Sequence
from pathlib import Path

from tunewell.console import say, shell_word, warn
from tunewell.errors import Refused, plural
from tunewell.files import cache_folder, write_text
from tunewell.job.schema import Job
from tunewell.job.slurm_gpus import gpus_of
from tunewell.launch.slurm import cluster, environment, script
from tunewell.runs import consent, effects
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import SlurmJob


def rendered(job: Job, folder: Path, overrides: Sequence[str] = ()) -> str:
    """Return the batch script, set to use this machine's caches and to keep the Hub offline."""
    from huggingface_hub import constants

    assert job.slurm
    exports = {
        "HF_HUB_CACHE": str(Path(constants.HF_HUB_CACHE).absolute()),
        "HF_HUB_OFFLINE": "1",
        "TUNEWELL_CACHE": str(cache_folder().absolute()),
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(max(30, script.save_ahead(job.slurm))),
    }
    return script.render(job, folder, sys.executable, exports, overrides)


def fit(job: Job) -> None:
    """Check a job against the Slurm cluster, and refuse a request that it can't meet.

    If the job asks for no number of CPUs, `slurm.cpus_per_node` is set to one that the nodes have.
    """
    assert job.slurm
    try:
        all_nodes = cluster.nodes(job.slurm)
    except cluster.Unanswered as error:
        raise Refused(
            f"The job has a slurm section, but {error}. Submit it from a login node, "
            "or train here with slurm=null."
        ) from None
    suitable = cluster.suitable_nodes(job.slurm, all_nodes)
    _warn_of_unused_gpus(job, suitable)
    if not script.cpus_asked(job.slurm):
        largest = sorted((node.cpus for node in suitable), reverse=True)[: job.slurm.nodes]
        wanted = script.CPUS_PER_WORKER * script.workers_of(job)
        job.slurm.cpus_per_node = min(wanted, *largest)
    folder = Path(job.output, job.name or "run")
    options = script.options(job, folder)
    overruled = environment.overruled(options)
    if overruled:
        say(f"The job's keys take the place of {', '.join(overruled)}.")
    try:
        cluster.command("sbatch", "--test-only", stdin=rendered(job, folder), options=options)
    except cluster.Unanswered as error:
        # Nodes that are down for now will come back.
        if "Required node not available" not in str(error):
            raise Refused(f"Slurm refuses the job: {error}. {cluster.offers(all_nodes)}") from None


def _warn_of_unused_gpus(job: Job, suitable: list[cluster.Node]) -> None:
    assert job.slurm
    granted = gpus_of(job.slurm).number
    used = script.workers_of(job) if granted and job.compute.device != "cpu" else 0
    fix = "Ask for fewer, or remove compute.workers and compute.device"
    on_every_node = min(node.gpus(None) for node in suitable)
    if job.slurm.options.get("exclusive") is True and on_every_node > granted:
        granted = on_every_node
        fix = f"--exclusive takes whole nodes: set slurm.gpus_per_node={granted}, or remove it"
    if used < granted:
        warn(f"The job holds {plural(granted, 'GPU')} on each node, and trains on {used}. {fix}.")


def submit(folder: RunFolder, job: Job, overrides: Sequence[str] = ()) -> None:
    """Write the run's slurm.sh and submit it. If sbatch fails, restore the earlier status."""
    with folder.launching() as earlier_status:
        file = folder.path / "slurm.sh"
        write_text(file, rendered(job, folder.path, overrides))
        folder.save(SlurmJob(log_start=folder.log_size()))
        options = script.options(job, folder.path)
        try:
            printed = cluster.command("sbatch", "--parsable", str(file), options=options)
        except cluster.Unanswered as error:
            folder.save(earlier_status)
            folder.remove(SlurmJob)
            raise Refused(
                f"Slurm did not take the job: {error}. Check `squeue`, and try again."
            ) from None
        job_id, _, cluster_name = printed.strip().splitlines()[-1].partition(";")
        slurm_job = folder.read_slurm() or SlurmJob()  # Read it again: the job may have begun.
        slurm_job = slurm_job.replace(job_id=job_id, cluster=cluster_name or None)
        folder.save(slurm_job)
        consent.agree(effects.of_slurm_job(slurm_job), folder)
    say(
        f"Submitted as Slurm job {job_id}. "
        f"Follow it with: tunewell logs --follow {shell_word(folder.path)}"
    )
