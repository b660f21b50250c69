"""What only runs where torchvision and timm are installed: `.ci/part torchvision`."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

import pictures
import tiny
import tunewell
from tunewell.errors import Refused

pytestmark = pytest.mark.integration
timm = pytest.importorskip("timm")
TINY_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}


def save_timm_model(folder, architecture, labels, arguments):
    """Writes a random model as timm publishes one."""
    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=len(labels), **arguments)
    model.pretrained_cfg["input_size"] = (3, 32, 32)
    config = {"label_names": labels} if labels else {}
    timm.models.save_for_hf(model, folder, config, model_args=arguments, safe_serialization=True)
    return str(folder)


def assert_pipeline_agrees(run, folder, rows):
    files = [row["image"] for row in rows]
    theirs = [
        best for best, *_ in transformers.pipeline("image-classification", str(folder))(files)
    ]
    ours = tunewell.predict(run.path, files)
    assert [each["label"] for each in ours] == [each["label"] for each in theirs]
    assert [each["confidence"] for each in ours] == pytest.approx(
        [each["score"] for each in theirs], abs=1e-4
    )


@pytest.mark.parametrize(
    ("architecture", "labels", "arguments", "lora"),
    [
        ("test_resnet", ["a", "b", "c", "d", "e"], {}, False),
        ("test_efficientnet", [], {}, False),
        ("vit_tiny_patch16_224", ["a", "b", "c", "d", "e"], TINY_VIT, True),
        ("vit_tiny_patch16_224", [], TINY_VIT, True),
    ],
)
def test_a_timm_model_trains_and_gives_our_answers_in_a_pipeline(
    tmp_path, architecture, labels, arguments, lora
):
    base = save_timm_model(tmp_path / "base", architecture, labels, arguments)
    rows = pictures.labelled(12)
    keys = ("train.steps=2", "compute.precision=fp32", *["lora.rank=2"] * lora)
    run = tiny.train(base, rows, *keys)
    assert {each["label"] for each in tunewell.predict(run.path, rows)} <= set(pictures.COLOURS)
    final = tunewell.merge(run.path) if lora else run
    assert_pipeline_agrees(run, final.path / "model", rows)

    # Training goes on from it with other labels, which replace those in its config.
    renamed = [row | {"label": "red" if row["label"] == "red" else "other"} for row in rows]
    again = tiny.train(str(final.path), renamed, "train.steps=1", "compute.precision=fp32")
    assert_pipeline_agrees(again, again.path / "model", rows)
    config = transformers.AutoConfig.from_pretrained(again.path / "model")
    assert set(config.id2label.values()) == {"red", "other"}


def test_a_real_timm_model_learns_colours():
    rows = pictures.labelled(12)
    run = tiny.train("timm/resnet18.a1_in1k", rows, "train.steps=1")
    assert [each["label"] for each in tunewell.predict(run, rows)] == [r["label"] for r in rows]
    assert_pipeline_agrees(run, run.path / "model", rows)


def test_image_args_are_refused_for_a_timm_model(tmp_path):
    base = save_timm_model(tmp_path / "base", "test_resnet", ["a", "b"], {})
    with pytest.raises(Refused, match="pretrained_cfg"):
        tiny.prepared(base, pictures.labelled(6), "data.image_args.do_resize=false")


def test_a_timm_model_with_two_heads_is_refused(tmp_path):
    base = save_timm_model(
        tmp_path / "base", "deit_tiny_distilled_patch16_224", ["a", "b"], TINY_VIT
    )
    with pytest.raises(Refused, match="has two heads"):
        tiny.prepared(base, pictures.labelled(6))


def test_a_model_gives_the_same_answers_without_torchvision(image_model):
    run = tiny.train(image_model("vit"), pictures.labelled(12), "train.steps=2")
    program = f"""
import json, sys
sys.modules["torchvision"] = sys.modules["timm"] = None
import transformers, tunewell
assert not transformers.utils.is_torchvision_available()
print(json.dumps(tunewell.predict({str(run.path)!r}, "photos")))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == tunewell.predict(run.path, "photos")
