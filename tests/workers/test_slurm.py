"""Runs under a real Slurm with two nodes."""

import json
import resource
import shutil
import socket
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import manual
import stored
import tiny
import tunewell
from tunewell.cli.commands import app
from tunewell.workflows.status import Run
from workers import sameness, sweeping
from workers.servers import until
from workers.test_trackers import in_wandb

pytestmark = pytest.mark.workers


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True)


def steps_done(run):
    return len(tiny.steps(run))


def ended(run):
    log = list(tunewell.logs(run, follow=True))
    return tunewell.status(run), "\n".join(log)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    with (
        subprocess.Popen([Path(__file__).parents[2] / "scripts/slurm-cluster", folder]) as servers,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        try:
            until(
                lambda: slurm("sinfo", "-h", "-p", "main", "-o", "%D %T").stdout == "2 idle\n", 60
            )
            yield folder
        finally:
            servers.terminate()


@pytest.fixture(scope="module")
def job(model, tmp_path_factory):
    rows = tiny.write(tmp_path_factory.mktemp("data") / "rows.jsonl", tiny.labelled(60))
    return [
        f"model={model('bert')}",
        f"data={{train: {rows}, holdout: 0}}",
        "train={steps: 125, batch_size: 4}",
        "compute={device: cpu, precision: fp32}",
    ]


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        return tunewell.train(*job, f"output={tmp_path_factory.mktemp('unbroken')}")


@pytest.fixture(scope="module", autouse=True)
def long_run(cluster, job, tmp_path_factory):
    """125 steps of over a second each, in jobs of one minute. It runs beside the other tests."""
    with chdir(tmp_path_factory.mktemp("long")):
        keys = "slurm={time: 1, cpus_per_node: 1, options: {nodelist: n1}}"
        return tunewell.train(*job, keys, sameness.with_fault("slow 0 1"))


@pytest.fixture(scope="module", autouse=True)
def overtime(cluster):
    """The log of a plain job that runs into its time limit meanwhile."""
    slurm("sbatch", "--time=1", "--nodelist=n1", f"--output={cluster}/late.log", "--wrap=sleep 600")
    return cluster / "late.log"


@pytest.fixture
def silent_controller(cluster):
    """A slurm.conf whose controller never answers. Pausing the real one would hit `long_run`."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        conf = Path("silent.conf").absolute()
        port = server.getsockname()[1]
        conf.write_text(f"Include {cluster}/slurm.conf\nSlurmctldPort={port}\nMessageTimeout=1\n")
        yield conf


def assert_equal(run, unbroken):
    assert tiny.steps(run) == tiny.steps(unbroken)
    expected = tiny.weights(unbroken)
    assert all(torch.equal(weight, expected[name]) for name, weight in tiny.weights(run).items())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("{partition: mian}", "no partition mian. Did you mean main?"),
        ("{nodes: 3}", "slurm.nodes=3 can't be met"),
        ("{gpus_per_node: 'h100:1'}", "slurm.gpus_per_node=h100:1 can't be met"),
        ("{gpus_per_node: 9}", "slurm.gpus_per_node=9 can't be met"),
        ("{memory: 2000G}", "slurm.memory=2000G can't be met"),
        ("{time: 2-00:00:00}", "the run requeues itself"),
        ("{constraint: quantum}", "Slurm refuses the job"),
        ("{options: {no-such: 1}}", "Slurm refuses the job"),
    ],
)
def test_a_request_that_can_not_be_met_is_refused_with_what_there_is(job, keys, message):
    with pytest.raises(tunewell.Refused) as refusal:
        tunewell.train(*job, f"slurm={keys}")
    assert message in str(refusal.value)
    assert "main: 2 x 8 CPUs, 16G, gpu:H100:8, time limit 1:00:00" in str(refusal.value)
    assert not tunewell.list()


@pytest.mark.parametrize("source", stored.FORMATS, ids=lambda path: path.name)
def test_a_stored_batch_script_finishes_its_run(source):
    runs = stored.unpack(source, "sft")
    assert slurm("sbatch", "--wait", "--nodelist=n2", runs / "submitted/slurm.sh").returncode == 0
    run = Run(runs / "submitted")
    assert run.state == "succeeded"
    assert tiny.steps(run) == pytest.approx(tiny.steps(Run(runs / "finished")), rel=1e-4)


def test_doctor_reads_sbatchs_own_refusals():
    for option, cause in (("-pnone", "invalid-partition"), ("--gres=gpu:A1:1", "invalid-gres")):
        Path("log").write_text(slurm("sbatch", option, "--wrap=true").stderr)
        assert [found["id"] for found in tunewell.doctor("log")["causes"]] == [cause]


def test_two_nodes_with_zero_3_equal_one_process_under_awkward_names(model, tmp_path):
    words = sameness.job(model, tmp_path, "sft", optimizer="adamw")
    alone, start = (
        tunewell.train(*words),
        tunewell.train(*words, "train={steps: 1, learning_rate: 0}"),
    )
    Path("site.yaml").write_text(
        "partition: main\ngpus_per_node: H100:2\ncpus_per_node: 1\nnodes: 1\n"
    )
    soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (2**16, hard))
    try:
        run = tunewell.train(
            *words, *sameness.ENGINES["zero3"], "slurm=site.yaml", "slurm.nodes=2",
            "slurm.setup=[ulimit -l > limit.txt, 'echo \"$GREETING\"']", wait=True,
            name="it's $(touch a) 100%j #1", output="my `touch b` runs", env={"NOTE": "$(touch c)\n#x"},
        )  # fmt: skip
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (soft, hard))
    assert (run.summary["compute/workers"], run.summary["compute/engine"]) == (2, "deepspeed")
    sameness.assert_same(run.path, alone, start, "adamw")
    assert "on n[1-2]" in (run.path / "log.txt").read_text()
    assert Path("limit.txt").read_text() != "64\n"
    assert not any(Path(name).exists() for name in "abc")
    assert tunewell.doctor(run.path / "log.txt") == {"causes": []}


def test_the_university_guide(model):
    reviews = [{"text": f"day {number}", "label": number % 5} for number in range(2200)]
    file, test = tiny.write("reviews.jsonl", reviews[:1100]), tiny.write("t.jsonl", reviews[1100:])
    small = (
        f"model={model('bert')}", f"data.train={file}", f"data.test={test}", "train.steps=3", *manual.ON_A_CPU,
        "slurm={gpus_per_node: 'H100:1', cpus_per_node: 1, memory: 1G, setup: [echo loaded], options: {nodelist: n2}}",
    )  # fmt: skip
    page = manual.guide("university")
    assert "gpu:nvidia-rtx-a6000:1" in manual.run(*manual.commands(page)[0]).stdout
    _, _, listed, log, status = manual.follow(page, manual.with_overrides(*small))
    assert "yelp" in listed and "None" not in listed
    assert "900 train rows, 1,000 test rows, 100 eval rows" in log
    assert "succeeded" in status and "test/accuracy" in status
    assert tiny.steps(tunewell.Run(Path("runs/yelp")), "examples") == [60] * 3


def test_the_three_nodes_guide(model):
    page = manual.guide("three-nodes")
    shutil.copy(manual.ROOT / "tests/importer/three_nodes.sh", "launch.sbatch")
    tiny.write("conversations.jsonl", tiny.exchanges(40))
    small = (
        f"model={model('llama')}", "data.max_length=128", "train={steps: 3, batch_size: 8}", *manual.ON_A_CPU,
        "slurm={partition: main, nodes: 2, gpus_per_node: 'H100:1', cpus_per_node: 1, memory: 1G, time: 30}",
    )  # fmt: skip
    imported, planned, _, report = manual.follow(page, manual.with_overrides(*small))
    assert "template: llama2" in imported and "[/INST]" in planned and "deepspeed" in planned
    run = tunewell.Run(Path("runs/llama-full"))
    assert (run.summary["compute/workers"], run.summary["compute/engine"]) == (2, "deepspeed")
    assert "eval/loss" in Path(report.strip()).read_text()
    ((sent, history),) = in_wandb(run)
    assert sent.project == "llama-tuning"
    assert [line["loss"] for line in history if "loss" in line] == tiny.steps(run)


def test_a_sweep_submits_its_trials(model):
    # Each job outlasts its run's success, as on a busy cluster.
    lingers = """trap 'code=$?; sleep 8; finish "$code"' EXIT"""
    section = "slurm=" + json.dumps({"cpus_per_node": 1, "setup": [lingers]})
    sweeping.assert_sweeps_side_by_side(model, section, "slurm.json")


def test_a_failed_setup_line_stops_the_job_and_is_diagnosed(job):
    setup = "slurm.setup=[echo fine, module load python && echo loaded, touch went-on]"
    result = CliRunner().invoke(app, ["train", *job, "name=run", setup, "--wait"])
    assert result.exit_code == 1 and not Path("went-on").exists()
    assert "Root cause (module-command-missing)" in result.stderr
    status = tunewell.status("run")
    assert (
        status["state"] == "failed"
        and "slurm.setup line 2, with exit status 127" in status["reason"]
    )


def test_the_shells_variables_neither_beat_the_keys_nor_hide_the_job(job, monkeypatch, capsys):
    foreign = {
        "SBATCH_PARTITION": "urgent", "SBATCH_EXPORT": "NONE", "SBATCH_JOB_NAME": "other",
        "SBATCH_GPUS": "3", "SBATCH_MEM_PER_CPU": "5", "SBATCH_TIMELIMIT": "17", "SQUEUE_USERS": "nobody",
        "SQUEUE_PARTITION": "urgent", "SINFO_PARTITION": "urgent", "SCANCEL_USER": "nobody",
        # As within a job on a compute node.
        "SLURM_JOB_ID": "99999", "SLURM_MEM_PER_CPU": "100", "SLURM_CPU_BIND": "mask_cpu:0xF000000",
    }  # fmt: skip
    for name, value in (foreign | {"CARRIED": "along"}).items():
        monkeypatch.setenv(name, value)
    keys = "slurm={partition: unlisted, memory: 4G, cpus_per_node: 1, options: {nodelist: n2, hold: true}}"
    run = tunewell.train(*job, keys, "train.steps=2", "slurm.setup=printenv CARRIED > carried")
    assert "take the place of SBATCH_EXPORT, SBATCH_GPUS" in capsys.readouterr().err
    with pytest.raises(tunewell.Refused, match="still queued"):
        tunewell.resume(run)
    number = tunewell.status(run)["slurm_job"]
    described = slurm("scontrol", "show", "job", number).stdout
    assert "Partition=unlisted" in described and "TimeLimit=00:17:00" in described
    assert "gpu" not in described.lower().replace(str(Path.cwd()).lower(), "")
    slurm("scontrol", "release", number)
    status, log = ended(run)
    assert status["state"] == "succeeded", log
    assert Path("carried").read_text() == "along\n"


def test_a_total_of_gpus_is_spread_and_none_idles_without_a_word(job, capsys):
    held = "slurm={nodes: 2, cpus_per_node: 1, options: {hold: true}}"
    for keys, granted, warning in (
        (["slurm.options.gpus=6"], "gpu:3", None),
        (["slurm.options.gpus=6", "compute.workers=2"], "gpu:3", "3 GPUs on each node, and trains on 2"),
        (["slurm.gpus_per_node=2", "slurm.options.exclusive=true"], "gpu:2", "8 GPUs on each node"),
    ):  # fmt: skip
        run = tunewell.train(*job, held, "compute.device=auto", "train.batch_size=32", *keys)
        said = capsys.readouterr().err
        assert warning in said if warning else "The job holds" not in said
        number = tunewell.status(run)["slurm_job"]
        assert f"TresPerNode=gres:{granted}" in slurm("scontrol", "show", "job", number).stdout
        tunewell.cancel(run)


def test_a_python_that_needs_its_module_starts_after_the_setup_lines(job, monkeypatch):
    python = Path("python").absolute()
    python.write_text(f'#!/bin/sh\n[ "$LOADED" ] || exit 127\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    keys = ("slurm={cpus_per_node: 1, options: {nodelist: n2}}", "train.steps=2")
    with pytest.raises(tunewell.Failed, match=r"slurm\.setup line 1, with exit status 1"):
        tunewell.train(*job, *keys, "name=run", "slurm.setup=['false']", wait=True)
    assert tunewell.resume("run", "slurm.setup=export LOADED=1", wait=True).state == "succeeded"


def test_workers_run_in_an_apptainer_container(job, unbroken, tmp_path_factory):
    """The image is an empty tree, into which this machine's programs are mounted."""
    assert shutil.which("apptainer"), "needs Apptainer: see docs/contributing.md"
    image = tmp_path_factory.mktemp("image")
    for name in ("bin", "lib", "lib64"):
        (image / name).symlink_to(f"usr/{name}")
    for name in ("usr", "etc", "dev", "proc", "sys", "tmp", "var/tmp", "root"):
        (image / name).mkdir(parents=True)
    (image / "in-the-image").touch()
    (image / "python").write_text(f'#!/bin/sh\nls /in-the-image && exec {sys.executable} "$@"\n')
    (image / "python").chmod(0o755)
    mounts = ["/usr", sys.base_prefix, sys.prefix, str(Path(tunewell.__file__).parent)]
    run = tunewell.train(
        *job, "slurm={cpus_per_node: 1, options: {nodelist: n2}, srun_options: {label: true}}",
        slurm={"setup": f"PATH={Path(shutil.which('apptainer')).parent}:$PATH", "container": {"image": str(image), "python": "/python", "mounts": mounts}},
        # Without /tmp and the home folder, and with a user's rights, not root's.
        env={"APPTAINER_CONTAIN": "1", "APPTAINER_NO_PRIVS": "1"}, wait=True,
    )  # fmt: skip
    assert (run.path / "log.txt").read_text().count("0: /in-the-image") == 2
    assert_equal(run, unbroken)


def test_a_node_that_lacks_a_file_or_its_gpus_is_named(job):
    tiny.write("rows.jsonl", tiny.labelled(9))
    on_n2 = "slurm={cpus_per_node: 1, options: {nodelist: n2}}"
    with pytest.raises(tunewell.Failed, match=r"Node n2 is not fit to train: it can't see .*rows"):
        tunewell.train(*job, on_n2, "data.train=rows.jsonl", "slurm.setup=rm rows.jsonl", wait=True)
    with pytest.raises(tunewell.Failed, match=r"On n2, torch .* sees 0 GPUs for 1 worker"):
        tunewell.train(*job, on_n2, "compute.device=auto", "slurm.gpus_per_node=1", wait=True)


def test_a_waiting_run_says_why_outlasts_an_outage_and_is_withdrawn(job, silent_controller):
    run = tunewell.train(*job, "name=run", "slurm.options.hold=true")
    assert tunewell.status(run)["reason"] == "Slurm has it pending: JobHeldUser."
    assert (
        "queued" in (listed := CliRunner().invoke(app, ["list"]).stdout) and "JobHeldUser" in listed
    )
    with pytest.raises(tunewell.Refused, match="still queued as Slurm job"):
        tunewell.resume(run)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(silent_controller))
        status = tunewell.status(run)
    assert status["state"] == "queued" and "can't be asked" in status["reason"]
    assert tunewell.cancel(run).state == "cancelled"
    assert slurm("squeue", "-h", "-t", "pending", "-j", status["slurm_job"]).stdout == ""


def test_a_job_whose_step_gets_no_answer_from_the_controller_is_requeued(job, silent_controller):
    at_first = f'[ "$SLURM_RESTART_COUNT" ] || srun() {{ SLURM_CONF={silent_controller} command srun "$@"; }}'
    on_n2 = "slurm={cpus_per_node: 1, options: {nodelist: n2}}"
    status, log = ended(tunewell.train(*job, on_n2, "train.steps=2", slurm={"setup": [at_first]}))
    assert status["state"] == "succeeded", log
    assert "Socket timed out" in log and "start 2, on n2" in log


def test_a_run_outlasts_a_killed_worker_scancel_cancel_and_preemption(job, unbroken):
    keys = ("name=run", "save.every=5", "slurm={cpus_per_node: 1, options: {nodelist: n2}}")
    run = tunewell.train(*job, *keys, sameness.with_fault("SIGKILL 0 8"))
    status, log = ended(run)
    assert status["state"] == "failed" and "The steps up to 5 are saved" in status["reason"]
    assert "Root cause (killed)" in log
    assert [cause["id"] for cause in tunewell.doctor(run)["causes"]] == ["killed"]

    slow = sameness.with_fault("slow 0 0.4")
    tunewell.resume(run, slow)
    until(lambda: steps_done(run) > 10)
    assert sameness.was_injected(slow)
    status = tunewell.status(run)
    assert status["state"] == "running"
    slurm("scancel", status["slurm_job"])
    status, _ = ended(run)
    assert status["state"] == "cancelled"
    assert (run.path / f"checkpoints/step-{steps_done(run)}").is_dir()
    # The same shows if the script had no time to record it, and Slurm has forgotten the job.
    record = json.loads((run.path / "slurm.json").read_text()) | {"ended": False, "job_id": "99999"}
    (run.path / "slurm.json").write_text(json.dumps(record))
    stored = json.loads((run.path / "status.json").read_text())
    (run.path / "status.json").write_text(json.dumps(stored | {"state": "running"}))
    assert run.state == "cancelled"

    tunewell.resume(run, slow)
    until(lambda: steps_done(run) > status["step"] + 2)
    slurm("sbatch", "--partition=urgent", "--nodelist=n2", "--cpus-per-task=8", "--wrap=sleep 1")
    until(lambda: tunewell.status(run)["attempt"] == 4 or time.sleep(2))
    assert "start 2, on n2" in (run.path / "log.txt").read_text()
    assert tunewell.cancel(run).state == "cancelled"
    # Each stop has saved the very step that it ended on.
    assert steps_done(run) == tunewell.status(run)["step"] < 125
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        assert_equal(tunewell.resume(run, "slurm=null"), unbroken)
    assert "slurm_job" not in tunewell.status(run)


def test_doctor_names_the_ways_in_which_slurm_ends_a_plain_job(overtime):
    def causes(log):
        return [found["id"] for found in tunewell.doctor(log)["causes"]]

    for log, ending in (
        ("preempted", "sbatch --partition=urgent --nodelist=n2 --cpus-per-task=8 --wrap=true"),
        ("node-failure", "scontrol update nodename=n2 state=down reason=test"),
    ):
        slurm("sbatch", "--nodelist=n2", "--no-requeue", f"--output={log}", "--wrap=sleep 600")
        until(Path(log).exists)
        slurm(*ending.split())
        until(lambda log=log: causes(log) == [log], 120)
    until(lambda: causes(overtime) == ["time-limit"])


def test_a_run_of_over_twice_its_time_limit_finishes_by_itself(long_run, unbroken):
    status, log = ended(long_run)
    assert status["state"] == "succeeded", log
    assert status["attempt"] >= 3
    assert "DUE TO TIME LIMIT" not in log
    assert_equal(long_run, unbroken)
