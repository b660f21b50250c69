import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import tiny
import tunewell
from tunewell.cli.commands import app
from tunewell.job import loading
from tunewell.job.values import slurm_seconds
from tunewell.launch.slurm import cluster, script
from tunewell.launch.slurm.state import Follower
from tunewell.runs.folder import RunFolder

JOB = ("model=lab/model", "data.train=rows.csv")
ONE_GPU = """
slurm:
  gpus_per_node: nvidia-rtx-a6000:1
  time: 1:00:00
  setup: [module load python, source "$HOME/venv/bin/activate"]
"""
THREE_NODES = """
compute: {deepspeed: {stage: 3}}
env: {NCCL_DEBUG: INFO, WANDB_NAME: first try}
slurm:
  partition: large
  nodes: 3
  gpus_per_node: H100:8
  cpus_per_node: 12
  memory: 2000GB
  time: 2-00:00:00
  setup: ['eval "$(conda shell.bash hook)"', conda activate tuning]
  options: {account: lab, mail_type: END, exclusive: true}
"""
APPTAINER = f"{ONE_GPU}  container: {{image: /images/my tunewell.sif, mounts: /scratch}}\n"
PYXIS = f"{ONE_GPU}  container: {{image: 'lab#tunewell:1', runtime: pyxis}}\n  srun_options: {{mpi: none, label: true}}\n"


def dry_run(text, *words):
    Path("job.yaml").write_text(text)
    return CliRunner().invoke(app, ["train", "job.yaml", *JOB, *words, "--dry-run"])


def test_a_dry_run_prints_the_request_and_makes_nothing():
    printed = dry_run(THREE_NODES, "name=big").stdout
    for option in ("job-name=big", "partition=large", "nodes=3", "ntasks-per-node=1", "cpus-per-task=12",
                   "gres=gpu:H100:8", "mem=2000G", "time=2-00:00:00", "account=lab", "mail-type=END",
                   "exclusive", "requeue", "signal=B:USR2@900", "propagate=NONE"):  # fmt: skip
        assert f"\n#SBATCH --{option}\n" in printed
    assert "tunewell.launch.agent 8 " in printed and not Path("runs").exists()


@pytest.mark.integration
@pytest.mark.parametrize("text", [ONE_GPU, THREE_NODES, APPTAINER, PYXIS])
def test_the_scripts_pass_shellcheck(text):
    assert shutil.which("shellcheck"), "needs shellcheck"
    done = subprocess.run(
        ["shellcheck", "-"], input=dry_run(text).stdout, text=True, capture_output=True
    )
    assert (done.returncode, done.stdout) == (0, "")


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=20))
def test_any_text_reaches_the_workers_as_it_is(text):
    job = loading.load(None, *JOB, {"slurm": {}, "env": {"NOTE": f"{text}\n#SBATCH --x {{cpus}}"}})
    lines = script.render(job, Path("/runs/a"), "/bin/python", {}).split("\n")
    (line,) = [line for line in lines if "NOTE" in line]
    assert not [line for line in lines if line.startswith("#SBATCH --x")]
    assert (
        subprocess.check_output(["bash", "-c", f'{line}; printf %s "$NOTE"']).decode()
        == job.env["NOTE"]
    )


@pytest.mark.parametrize(
    ("word", "message"),
    [('slurm.account=a"b', "misread"), ("output=a\nb", "misread"), ("slurm.options.time=5", "Set slurm.time"),
     ("slurm.options.p=a", "long names"), ("slurm.time=2 days", "12:00:00"), ("slurm.memory=lots", "64G"),
     ("slurm.gpus_per_node=H100", "H100:8"), ("slurm=none.yaml", "can't be read"), ("slurm=null", "no slurm section"),
     ("env.WANDB_API_KEY=1", "looks like a secret")],
)  # fmt: skip
def test_what_sbatch_would_misread_is_refused(word, message):
    result = dry_run(ONE_GPU, word)
    assert result.exit_code == 2 and message in result.stderr


def test_slurms_times_are_read_as_slurm_reads_them():
    times = {
        "90": 5400,
        "1:30": 90,
        "1:02:03": 3723,
        "1-2": 93600,
        "1-0:5": 86700,
        "1-00:00:07": 86407,
    }
    assert {text: slurm_seconds(text) for text in times} == times


def test_following_a_run_asks_the_controller_ever_more_rarely(monkeypatch):
    Path("run").mkdir()
    folder, now, asked = RunFolder(Path("run")), [0.0], []
    folder.set_status(state="queued")
    folder.write("slurm", {"job_id": "7", "log_start": 0})
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr(
        cluster, "entry", lambda *_: asked.append(now[0]) or cluster.Entry("PENDING", "Priority", 9)
    )
    follower = Follower(folder)
    for now[0] in range(3600):
        assert follower.status().reason.endswith("Priority.")
    assert len(asked) < 130 and asked[-1] - asked[-2] == 30
    monkeypatch.setattr(cluster, "entry", lambda *_: None)
    assert tunewell.status("run")["state"] == "cancelled"


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ("gpus: 24", "gpus-per-node=8"), ("gpus: 'h100:24'", "gpus-per-node=h100:8"),
        ("gpus-per-node: 8", "gpus-per-node=8"), ("gpus-per-task: 8", "gpus-per-node=8"),
        ("gres: 'gpu:a10:8,disk:5'", "gres=gpu:a10:8,disk:5"), ("tres-per-task: gres/gpu=8", "gres=gpu:8"),
        ("gpus-per-socket: 4, sockets-per-node: 2", "gpus-per-node=8"),
        ("gpus: 24, cpus-per-gpu: 3", "cpus-per-task=24"),
    ],
)  # fmt: skip
def test_each_way_of_asking_for_gpus_gives_a_worker_for_each(options, line):
    printed = dry_run(f"slurm: {{nodes: 3, options: {{{options}}}}}").stdout
    assert f"#SBATCH --{line}\n" in printed and "tunewell.launch.agent 8 " in printed
    assert len(re.findall(r"#SBATCH .*gpu", printed)) == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [("options: {gpus: 7}", "multiple of 3"), ("gpus_per_node: 4, options: {gpus: 24}", "Keep one"),
     ("options: {gres: 'gpu:a:1,gpu:b:1'}", "one type"), ("srun_options: {ntasks: 2}", "script's own")],
)  # fmt: skip
def test_a_doubtful_request_is_refused(keys, message):
    result = dry_run(f"slurm: {{nodes: 3, {keys}}}")
    assert result.exit_code == 2 and message in result.stderr


def stand_in(name, body):
    Path("bin").mkdir(exist_ok=True)
    Path("bin", name).write_text(
        f'#!/bin/bash\necho "{name} $*" >> {Path("calls").absolute()}\n{body}\n'
    )
    Path("bin", name).chmod(0o755)


def test_pyxis_gets_the_image_the_mounts_and_the_variables_in_both_steps():
    stand_in("srun", "")
    stand_in("python", '[ "$4" != mounts ] || echo /a:/a')
    job = loading.load(None, *JOB, yaml.safe_load(PYXIS), "slurm.setup=[]")
    Path("log.txt").touch()
    Path("job.sh").write_text(script.render(job, Path.cwd(), "python", {"HF_HUB_OFFLINE": "1"}))
    env = {"PATH": f"{Path('bin').absolute()}:/usr/bin:/bin", "SLURM_JOB_ID": "7"}
    subprocess.run(["bash", "job.sh"], env=env, check=True)
    check, train = [
        line for line in Path("calls").read_text().splitlines() if line.startswith("srun")
    ]
    for words in ("--mpi=none --label --container-image=lab#tunewell:1 --container-mounts=/a:/a",
                  "--container-name=tunewell-7", "--container-env=HF_HUB_OFFLINE", " python3 -P -m "):  # fmt: skip
        assert words in check and words in train


def test_a_job_on_another_cluster_is_followed_and_cancelled_there(model, monkeypatch):
    stand_in("sinfo", "echo 'CLUSTER: far'; echo 'main*|8|16384|(null)|infinite'")
    stand_in("sbatch", "echo '7;far'")
    stand_in("squeue", "echo 'CLUSTER: far'; echo 'PENDING|1:00|Priority|run'")
    stand_in("scancel", "")
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=":")
    run = tiny.train(model("bert"), tiny.labelled(9), "name=run", "slurm.options.clusters=near,far")
    assert run.state == "queued" and tunewell.cancel(run).state == "cancelled"
    calls = [line.split() for line in Path("calls").read_text().splitlines()]
    asked = {(words[0], word) for words in calls for word in words if "--clusters" in word}
    assert asked == {
        ("sinfo", "--clusters=near,far"), ("squeue", "--clusters=far"), ("scancel", "--clusters=far"),
    }  # fmt: skip


@pytest.mark.parametrize(
    ("word", "state", "reason"),
    [("RESV_DEL_HOLD", "queued", "resv_del_hold"), ("EXPEDITING", "queued", "expediting"),
     ("A_NEW_ONE", "queued", "a_new_one"), ("BOOT_FAIL", "interrupted", "could not start"),
     ("DEADLINE", "interrupted", "--deadline"), ("FAILED", "failed", "no log")],
)  # fmt: skip
def test_slurms_rarer_states_are_told_apart(word, state, reason, monkeypatch):
    Path("run").mkdir()
    folder = RunFolder(Path("run"))
    folder.set_status(state="queued")
    folder.write("slurm", {"job_id": "7", "log_start": 0})
    monkeypatch.setattr(cluster, "entry", lambda *_: cluster.Entry(word, "None", 9))
    status = Follower(folder).status()
    assert status.state == state and reason in status.reason
