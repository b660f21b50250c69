"""What leaves the machine holds no local path, and is otherwise as it was."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

import stored
from tunewell.tracking import public, public_model


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("model", "/home/ann/my models/bert", "bert"),
        ("model", "google/bert", "google/bert"),
        ("data.train.2.path", ["/a/b/*.csv", "owner/set"], ["*.csv", "owner/set"]),
        ("data.template", "/a/chat.jinja", "chat.jinja"),
        ("grpo.rewards", ["/a/b.py:good", "regex:/a/b", "/runs/rm"], ["b.py:good", "regex:/a/b", "rm"]),
        ("data.prompt_prefix", "/no_think", "/no_think"),
        ("data.label_separator", "/", "/"),
        ("data.labels", ["/Shopping/Food", "/Pets"], ["/Shopping/Food", "/Pets"]),
        ("env.HF_HOME", "/scratch/ann lee/hf", "[local path]"),
        ("env.HF_ENDPOINT", "https://mirror/hub", "https://mirror/hub"),
        ("slurm.setup", ["module load cuda/12", ". ~/env/activate"], ["module load cuda/12", "[local path]"]),
        ("track.mlflow", "sqlite:////home/ann/runs.db", "[local path]"),
        ("track.experiment", "/Users/ann/intents", "/Users/ann/intents"),
        ("env.MY_TOKEN", "abcdefgh", "***"),
    ],
)  # fmt: skip
def test_a_setting_loses_its_path_and_nothing_else(key, value, expected):
    assert public.setting(key, value) == expected


def test_an_uploaded_adapter_loads_once_its_base_is_put_beside_it():
    runs = stored.unpack(stored.JOB_2, "sft")
    own = runs / "finished/model"
    with public_model.staged(own) as staged:
        assert {file.name for file in staged.iterdir()} == {file.name for file in own.iterdir()}
        assert not [file for file in staged.iterdir() if bytes(runs) in file.read_bytes()]
        assert "./base_model" in (staged / "README.md").read_text()
        Path("base_model").symlink_to(runs / "base")
        loaded = peft.AutoPeftModelForCausalLM.from_pretrained(staged)
        assert transformers.AutoTokenizer.from_pretrained(staged).eos_token == "</s>"
    ids = torch.tensor([[3, 4, 5]])
    expected = peft.AutoPeftModelForCausalLM.from_pretrained(own)(ids).logits
    assert torch.equal(loaded(ids).logits, expected)


def test_configs_keep_their_labels_and_name_a_cached_base_by_its_hub_id():
    commit = "0a" * 20
    labels = {"id2label": {"0": "/Pets"}, "label2id": {"/Pets": 0}}
    files = {
        "adapter_config.json": {
            "base_model_name_or_path": f"/home/ann/hub/models--me--my-model/snapshots/{commit}"
        },
        "config.json": labels | {"text_config": {"_name_or_path": "/home/ann/base", "size": 4}},
        "tokenizer_config.json": {"vocab_file": "/home/ann/vocab.txt", "sep_token": "/"},
    }
    Path("model").mkdir()
    for name, content in files.items():
        Path("model", name).write_text(json.dumps(content))
    assert public_model.local_base(Path("model")) is None
    with public_model.staged(Path("model")) as staged:
        assert [json.loads((staged / name).read_text()) for name in files] == [
            {"base_model_name_or_path": "me/my-model", "revision": commit},
            labels | {"text_config": {"size": 4}},
            {"sep_token": "/"},
        ]
