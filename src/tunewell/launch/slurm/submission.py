"""Checks a request against the cluster, and hands a run's script to sbatch."""

import sys
from collections.abc import Sequence
from pathlib import Path

from tunewell.console import say, shell_word
from tunewell.errors import Refused
from tunewell.files import cache_folder, write_text
from tunewell.job.schema import Job
from tunewell.launch.slurm import cluster, script
from tunewell.runs.folder import RunFolder
from tunewell.runs.records import SlurmJob


def rendered(job: Job, folder: Path, overrides: Sequence[str] = ()) -> str:
    """Returns the batch script, under which the nodes use this machine's caches and no network."""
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
    """Refuses what the cluster can't meet. Fills in the CPUs, within what its nodes have."""
    assert job.slurm
    try:
        all_nodes = cluster.nodes()
    except cluster.Unanswered as error:
        raise Refused(
            f"The job has a slurm section, but {error}. Submit it from a login node, "
            "or train here with slurm=null."
        ) from None
    suitable = cluster.suitable_nodes(job.slurm, all_nodes)
    if not job.slurm.cpus_per_node:
        largest = sorted((node.cpus for node in suitable), reverse=True)[: job.slurm.nodes]
        wanted = script.CPUS_PER_WORKER * script.workers_of(job)
        job.slurm.cpus_per_node = min(wanted, *largest)
    try:
        folder = Path(job.output, job.name or "run")
        cluster.command("sbatch", "--test-only", stdin=rendered(job, folder))
    except cluster.Unanswered as error:
        # Nodes that are down for now will come back.
        if "Required node not available" not in str(error):
            raise Refused(f"Slurm refuses the job: {error}. {cluster.offers(all_nodes)}") from None


def submit(folder: RunFolder, job: Job, overrides: Sequence[str] = ()) -> None:
    """Writes the run's slurm.sh and submits it. A refusal leaves the status as it was."""
    with folder.launching() as earlier_status:
        file = folder.path / "slurm.sh"
        write_text(file, rendered(job, folder.path, overrides))
        folder.save(SlurmJob(log_start=folder.log_size()))
        try:
            printed = cluster.command("sbatch", "--parsable", str(file))
        except cluster.Unanswered as error:
            folder.save(earlier_status)
            folder.remove(SlurmJob)
            raise Refused(
                f"Slurm did not take the job: {error}. Check `squeue`, and try again."
            ) from None
        job_id = printed.strip().splitlines()[-1].partition(";")[0]
        slurm_job = folder.read_slurm() or SlurmJob()  # afresh, since the job may have begun
        folder.save(slurm_job.replace(job_id=job_id))
    say(
        f"Submitted as Slurm job {job_id}. "
        f"Follow it with: tunewell logs --follow {shell_word(folder.path)}"
    )
