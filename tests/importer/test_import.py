import json
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import tiny
import tunewell
from tunewell.cli.commands import app
from tunewell.importer.shell import ShellParser
from tunewell.job import loading
from tunewell.job.text import flat

ZERO3 = {"train_batch_size": "auto", "bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3}}


@pytest.fixture(autouse=True)
def files():
    Path("corpus").mkdir()
    rows = [
        {"ask": row["prompt"], "input": "", "past": [], "output": row["completion"]}
        for row in tiny.exchanges(9)
    ]
    Path("corpus/notes.json").write_text(json.dumps(rows))
    notes = {"file_name": "notes.json", "columns": {"prompt": "ask", "history": "past"}}
    talks = {"hf_hub_url": "lab/talks", "formatting": "sharegpt", "split": "sft"}
    Path("corpus/dataset_info.json").write_text(json.dumps({"notes": notes, "talks": talks}))
    Path("zero3.json").write_text(json.dumps(ZERO3))
    shutil.copy(Path(__file__).with_name("three_nodes.sh"), "launch.sh")


def imported(text, name="run.sh", **options):
    Path(name).write_text(text)
    return tunewell.import_(name, **options)


def test_a_three_node_script_becomes_a_job_whose_blanks_are_refused_by_name(model):
    result = CliRunner().invoke(app, ["import", "launch.sh"])
    Path("job.yaml").write_text(result.stdout)
    assert not Path("executed").exists() and "not-for-files" not in result.output
    with pytest.raises(tunewell.Refused) as refusal:
        tunewell.train("job.yaml")
    for blank in ("model (<model>)", "train.batch_size (<accumulation>)",
                  "train.learning_rate (<lr>)", "env.WANDB_PROJECT (<project>)"):  # fmt: skip
        assert blank in str(refusal.value)
    assert 'batch_size: "<accumulation> x 48"' in result.stdout

    filled = (
        f"model={model('llama')}",
        "train={batch_size: 96, learning_rate: 2e-5}",
        "env.WANDB_PROJECT=p",
    )
    job = loading.load(Path("job.yaml"), *filled)
    assert job.slurm.model_dump(exclude_defaults=True) == {
        "partition": "large", "nodes": 3, "gpus_per_node": "H100:8", "cpus_per_node": 12,
        "memory": "2000G", "time": "2-00:00:00", "options": {"mail-type": "END", "exclusive": True},
        "setup": ["module load cuda/12.4", "source ~/conda/etc/profile.d/conda.sh", "conda activate tuning"],
    }  # fmt: skip
    assert job.track.wandb is True
    assert job.env == {"NCCL_DEBUG": "INFO", "WANDB_PROJECT": "p", "WANDB_ENTITY": "lab",
                       "WANDB_NAME": "first try", "WANDB__SERVICE_WAIT": "300"}  # fmt: skip
    train = job.train
    assert (train.epochs, train.warmup, train.weight_decay, train.schedule, train.seed) == (
        2,
        "3%",
        0.1,
        "cosine",
        7,
    )
    assert (job.name, job.lora, job.save.every, job.save.keep) == ("full run", None, 50, 2)
    assert (job.data.template, job.data.max_length, job.data.holdout) == ("llama2", 128, None)
    assert (job.data.train.limit, job.eval.every) == (1000, 1)
    assert job.compute.deepspeed.file == str(Path("zero3.json").absolute())
    assert (job.compute.precision, job.compute.recompute) == ("bf16", True)
    assert set(tunewell.import_("launch.sh")["not_carried_over"]) == {
        "#SBATCH job-name", "GPUS_PER_NODE", "HF_TOKEN", "the command tee",
        "per_device_eval_batch_size", "logging_steps",
        "preprocessing_num_workers", "plot_loss", "flash_attn",
    }  # fmt: skip
    assert "no validation set is named" in result.stderr
    run = tunewell.train(
        "job.yaml", *filled, "slurm=null", "track=null", "compute={engine: native, device: cpu}"
    )
    assert (run.summary["steps"], run.summary["rows/train"]) == (2, 9)


YAML = "model_name_or_path: lab/model\ndataset: talks\ndataset_dir: corpus\nper_device_train_batch_size: 2\n"


def test_llama_factorys_defaults_are_written_out():
    job = imported(
        YAML + "val_size: 0.05\neval_strategy: steps\neval_steps: 9\n", "a.yaml", devices=4
    )["job"]
    assert job["train"] == {"batch_size": 8, "epochs": 3, "learning_rate": 5e-5, "schedule": "linear",
                            "warmup": 0, "weight_decay": 0, "clip": 1, "optimizer": "adamw", "seed": 42}  # fmt: skip
    assert (job["lora"], job["eval"]) == ({"rank": 8}, {"every": 9})
    assert job["data"] == {"train": {"path": "lab/talks", "split": "sft"}, "holdout": "5%",
                           "columns": {"messages": "conversations"}, "max_length": 2048}  # fmt: skip


@pytest.mark.parametrize(
    ("script", "size"),
    [
        ("CUDA_VISIBLE_DEVICES=0,1,2 llamafactory-cli train a.yaml", 6),
        ("FORCE_TORCHRUN=1 NNODES=2 NPROC_PER_NODE=4 lmf train a.yaml per_device_train_batch_size=1", 8),
        ("N=${N:-4}\nRUN=\"deepspeed --num_gpus $N\"\n$RUN src/train.py a.yaml > log 2>&1 &", 8),
        ("A=(--stage sft\n --gradient_accumulation_steps 3)\ntorchrun --nproc-per-node=2 src/train.py \"${A[@]}\"", 48),
        ("#SBATCH -N 2\n#SBATCH --gpus-per-node=a10:4\nC='lmf train a.yaml'\nsrun bash -lc \"$C\"", 16),
        ("torchrun --nproc_per_node $(nproc) src/train.py a.yaml", "<result of a command> x 2"),
    ],
)  # fmt: skip
def test_the_global_batch_follows_from_devices_and_accumulation(script, size):
    Path("a.yaml").write_text(YAML)
    assert imported(script)["job"]["train"]["batch_size"] == size


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", YAML + "stage: ppo", "Only the stages"),
        ("a.yaml", YAML.replace("talks", "talk"), "no data set talk. Did you mean talks"),
        ("a.yaml", "model: a", "not LLaMA-Factory's"),
        ("a.sh", "python other.py", "has no LLaMA-Factory command"),
        ("a.sh", "echo\necho 'open", "line 2: a quote is not closed"),
        ("a.sh", "A=12345678\n" + "A=$A$A\n" * 40, "over a million characters"),
    ],
)
def test_what_can_not_be_imported_is_refused(name, text, message):
    with pytest.raises(tunewell.Refused, match=message):
        imported(text, name)


PIECES = [
    "a",
    "b c",
    "'d $V'",
    '"e $V"',
    "$V-",
    "${V}x",
    '"\\$\\""',
    "\\ ",
    "''",
    " \\\n ",
    "${U:-f}",
    "g#h",
    "--k=v",
]


@given(st.lists(st.sampled_from([*PIECES, " "]), max_size=8))
def test_words_are_split_and_expanded_as_by_bash(pieces):
    script = f"V='1  2'\nprintf '%s\\n' start {''.join(pieces)} end # remark"
    (command,) = ShellParser("script", {}).commands(script)
    assert (
        command.words[2:] == subprocess.check_output(["bash", "-c", script], text=True).splitlines()
    )


def test_several_data_sets_become_a_mixture():
    text = YAML.replace("talks", "talks,notes") + "interleave_probs: 0.75,0.25\n"
    talks, notes = imported(text, "a.yaml")["job"]["data"]["train"]
    assert (float(talks["weight"]), float(notes["weight"])) == (0.75, 0.25)
    assert "messages" in talks["columns"] and notes["columns"]["history"]


@pytest.mark.parametrize(
    ("lines", "command"),
    [
        ("adapter_name_or_path: lab/a\nexport_dir: out/it", "tunewell merge lab/a model=lab/m --name it --output out"),
        ("template: qwen", "tunewell chat lab/m"),
        ("stage: sft\ndo_predict: true\neval_dataset: talks", "tunewell predict lab/m FILE"),
        ("do_train: false\ndataset: talks\nadapter_name_or_path: a b", "tunewell eval 'a b' FILE model=lab/m"),
        ("dataset: talks\nadapter_name_or_path: a,b", "tunewell merge b model=runs/merged-1/model"),
    ],
)  # fmt: skip
def test_other_work_gets_its_command_and_no_job(lines, command):
    with pytest.raises(tunewell.Refused, match=command):
        imported(f"model_name_or_path: lab/m\n{lines}", "a.yaml")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("stage: pt\ncutoff_len: 100", {"train.batch_tokens": 200, "train.batch_size": None}),
        ("stage: pt\npacking: false", {"train.batch_size": 2, "data.on_too_long": "truncate"}),
        ("neat_packing: true", {"train.batch_tokens": 4096}),
        ("ray_num_workers: 16", {"ray.nodes": 2, "ray.gpus_per_node": 8, "train.batch_size": 32}),
        ("push_to_hub: true\nhub_model_id: a/b\nhub_private_repo: false", {"hub.private": False}),
        ("lr_scheduler_type: constant\nwarmup_steps: 9", {"train.warmup": 0}),
        ("lr_scheduler_type: constant_with_warmup\nwarmup_steps: 9", {"train.warmup": 9}),
        ("use_dora: true", {"lora.variant": "dora"}),
        ("stage: dpo\npref_loss: simpo\nsimpo_gamma: 1", {"train.loss": "simpo", "train.beta": 0.1, "train.gamma": 1}),
        ("stage: kto\nkto_rejected_weight: 2", {"task": "kto", "train.class_weights.bad": 2}),
        ("stage: rm\nlora_dropout: 0.1", {"task": "reward", "lora.dropout": None}),
        ("adapter_name_or_path: lab/a", {"model": "lab/a", "lora.rank": None, "lora.targets": "all-linear"}),
    ],
)  # fmt: skip
def test_options_keep_their_meaning(lines, expected):
    found = dict(flat(imported(YAML.replace("talks", "notes") + lines, "a.yaml")["job"]))
    assert {key: found.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    "options",
    ["--gpus=24 -c 16", "--ntasks-per-node=8 --gpus-per-task=1 -c 2", "-n 24 --gpus-per-task=1 -c 2",
     "--gres=gpu:8 -c 16", "-n 48 --ntasks-per-gpu=2 -c 1", "--ntasks-per-node=4 --tres-per-task=gres/gpu:2 -c 4"],
)  # fmt: skip
def test_each_way_of_asking_for_gpus(options):
    Path("a.yaml").write_text(YAML)
    job = imported(f"#SBATCH -N 3 {options}\nlmf train a.yaml")["job"]
    assert job["slurm"] == {"nodes": 3, "gpus_per_node": "8", "cpus_per_node": 16}
    assert job["train"]["batch_size"] == 48


def test_a_v1_file_has_v1s_defaults():
    Path("sets.yaml").write_text(
        "a: {path: corpus/notes.json, source: local, size: 5}\nb: {path: lab/b, split: x}"
    )
    text = "model: lab/m\ntrain_dataset: sets.yaml\npeft_config: {name: lora, r: 4}\nglobal_batch_size: 6\ncp_size: 2"
    result = imported(text, "a.yaml")
    job = result["job"]
    assert job["data"]["train"] == [
        {"path": str(Path("corpus/notes.json").absolute()), "limit": 5}, {"path": "lab/b", "split": "x"},
    ]  # fmt: skip
    assert job["lora"] == {"rank": 4, "alpha": 16, "dropout": 0.05}
    train = job["train"]
    assert (train["batch_size"], train["learning_rate"], train["schedule"]) == (6, 1e-4, "constant")
    assert list(result["not_carried_over"]) == ["cp_size"]
