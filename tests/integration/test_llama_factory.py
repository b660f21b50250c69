"""Beside LLaMA-Factory's own files, which come from its source release on PyPI."""

import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import transformers
import yaml
from tokenizers import SentencePieceBPETokenizer

import tiny
import tunewell
from tunewell.job import loading

pytestmark = pytest.mark.integration
# Its template module alone. The packages that only its audio and its other modules need are absent.
ORACLE = """
import json, sys, types
from unittest.mock import MagicMock
import transformers
package = types.ModuleType("llamafactory.data")
package.__path__ = [sys.argv[1] + "/llamafactory/data"]
sys.modules |= {"llamafactory.data": package, "llamafactory.data.mm_plugin": MagicMock()}
sys.path.insert(0, sys.argv[1])
from llamafactory.data.template import TEMPLATES
turns, found = json.loads(sys.argv[2]), []
for folder in sys.argv[3:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    found.append(TEMPLATES["llama2"].encode_multiturn(tokenizer, turns[1:], turns[0]["content"]))
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    download = [
        "download",
        "--quiet",
        "--no-deps",
        "--no-binary=llamafactory",
        "llamafactory==0.9.5",
    ]
    subprocess.run([sys.executable, "-m", "pip", *download], cwd=folder, check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    return folder / "llamafactory-0.9.5"


@pytest.mark.parametrize(
    ("file", "task", "size", "engine"),
    [("train_lora/qwen3_lora_sft.yaml", "sft", 8, "native"), ("train_lora/qwen3_lora_sft.sh", "sft", 8, "native"),
     ("train_full/qwen3_full_sft.yaml", "sft", 2, "deepspeed"), ("train_lora/qwen3_lora_dpo.yaml", "dpo", 8, "native"),
     ("train_lora/qwen3_lora_kto.yaml", "kto", 8, "native"), ("train_lora/qwen3_lora_reward.yaml", "reward", 8, "native"),
     ("v1/train_lora/train_lora_sft.yaml", "sft", 1, "native")],
)  # fmt: skip
def test_its_examples_import_and_train(source, model, file, task, size, engine):
    Path("job.yaml").write_text(tunewell.import_(source / "examples" / file)["text"])
    folder = model("qwen3", config={"max_position_embeddings": 2048})
    run = tunewell.train(
        "job.yaml", f"model={folder}", "train.steps=2", "data.train.limit=40", "compute.device=cpu"
    )
    assert (run.summary["task"], run.summary["compute/engine"]) == (task, engine)
    assert tiny.steps(run, "examples") == [size, size]
    assert (run.path / "model/adapter_config.json").exists() is ("lora" in file)


def test_its_kto_demo_is_recognised_with_its_ratings(source, model):
    file = source / "data/kto_en_demo.json"
    ready = tiny.prepared(model("qwen3", config={"max_position_embeddings": 2**14}), str(file), "data.max_length=16000")  # fmt: skip
    ratings = [ready.task.describe(example)["rating"] == "good" for example in tiny.examples(ready)]
    assert ready.job.task == "kto"
    assert ratings == [row["label"] for row in json.loads(file.read_text())]


def test_each_of_its_examples_is_a_valid_job_or_is_refused_with_its_reason(source):
    reasons = "trains nothing|Accelerate's launcher|Only the stages|finetuning_type is|has no data set|neither a model"
    jobs = 0
    for file in sorted(source.glob("examples/**/*.yaml")):
        options = yaml.safe_load(file.read_text())
        try:
            imported = tunewell.import_(file)
        except tunewell.Refused as refusal:
            assert re.search(reasons, str(refusal)), file
            if options.get("do_train") or "train_dataset" in options:
                assert re.search(
                    "Only the stages|finetuning_type is|has no data set", str(refusal)
                ), file
            continue
        assert options.get("do_train") or "train_dataset" in options, file
        is_lora = "lora" in (
            options.get("finetuning_type"),
            (options.get("peft_config") or {}).get("name"),
        )
        Path("job.yaml").write_text(re.sub(r"(?m)^([^#\n]*)<[^>]*>", r"\1filled", imported["text"]))
        job = loading.load(Path("job.yaml"))
        assert bool(job.lora) == is_lora and bool(job.ray) == ("ray_num_workers" in options), file
        assert bool(job.train.batch_tokens) >= bool(
            options.get("packing") or options.get("stage") == "pt"
        )
        jobs += 1
    assert jobs > 40


def sentencepiece_model(name, legacy):
    """With Llama's own tokenizer class, over a vocabulary of our words."""
    pieces = SentencePieceBPETokenizer()
    text = [" ".join(tiny.WORDS), "[INST] <<SYS>>\n<</SYS>> [/INST]"] * 3
    pieces.train_from_iterator(
        text, special_tokens=["<unk>", "<pad>", "<s>", "</s>"], show_progress=False
    )
    trained = json.loads(pieces.to_str())["model"]
    folder = tiny.save(Path(name).absolute(), "llama")
    transformers.LlamaTokenizer(
        trained["vocab"], [*map(tuple, trained["merges"])], legacy=legacy
    ).save_pretrained(folder)
    return folder


def test_the_llama2_template_gives_its_tokens(source, model):
    contents = ["mild", "hot day\nmore sun", "cold and snow", "then", "teal"]
    roles = ["system", *["user", "assistant"] * 2]
    turns = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)]
    folders = [
        sentencepiece_model("new", False),
        sentencepiece_model("legacy", True),
        model("llama"),
    ]
    printed = subprocess.check_output(
        [sys.executable, "-c", ORACLE, source / "src", json.dumps(turns), *folders]
    )
    alpaca = {
        "system": "mild",
        "instruction": "hot day",
        "input": "more sun",
        "output": "cold and snow",
    }
    for folder, pairs in zip(folders, json.loads(printed.splitlines()[-1]), strict=True):
        for row, theirs in (({"messages": turns}, pairs), (alpaca, pairs[:1])):
            (ours,) = tiny.examples(tiny.prepared(folder, [row], "data.template=llama2"))
            assert ours.tokens.tolist() == [
                token for asked, reply in theirs for token in asked + reply
            ]
            assert ours.tokens[ours.fields["loss_mask"] == 1].tolist() == [
                t for _, reply in theirs for t in reply
            ]


def test_its_example_with_images_imports_and_trains(source, image_model):
    imported = tunewell.import_(source / "examples/train_lora/qwen3vl_lora_sft.yaml")["text"]
    Path("job.yaml").write_text(imported)
    assert yaml.safe_load(imported)["data"]["max_image_size"] == 512
    small = (f"model={image_model('qwen2_5_vl')}", "data={max_image_size: 32, max_length: 256}")
    facts = tunewell.plan("job.yaml", *small)
    assert facts["images"] >= 6 and facts["estimate"]["measured"]
    run = tunewell.train("job.yaml", *small, "train.steps=2", "compute.device=cpu")
    assert run.state == "succeeded"
