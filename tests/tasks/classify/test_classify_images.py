import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

import interruptions
import pictures
import tiny
import tunewell
from tunewell.errors import Refused

QUICK = ("train.learning_rate=3e-3", "train.epochs=4")


def plain_logits(folder, rows):
    model = transformers.AutoModelForImageClassification.from_pretrained(folder).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    inputs = processor([Image.open(row["image"]) for row in rows], return_tensors="pt")
    return model, model(**inputs).logits


@pytest.mark.parametrize("kind", pictures.CLASSIFIERS)
def test_the_loss_and_gradient_equal_plain_transformers(image_model, kind):
    rows = pictures.labelled(6)
    plainly = ("data.augment=false", "train.dropout=0", "compute.micro_batch_tokens=32")
    rows[0]["label"] = "red"  # or the fitted head would leave little to learn
    run, ours = tiny.gradient(image_model(kind), rows, *plainly)
    model, logits = plain_logits(run.path / "model", rows)
    loss = F.cross_entropy(logits, torch.tensor([model.config.label2id[r["label"]] for r in rows]))
    loss.backward()
    assert tiny.steps(run) == pytest.approx([loss.item()], rel=1e-5)
    assert tiny.relative_error(ours, tiny.gradients_of(model)) < 1e-4


@pytest.mark.parametrize(("size", "rate"), [(0.016, 8e-6), (0.23, 1e-4)])
def test_the_default_rate_follows_the_size_of_the_weights(image_model, size, rate):
    shutil.copytree(image_model("vit"), "base")
    model = transformers.AutoModel.from_pretrained("base")
    for weight in model.parameters():
        weight.data = size * torch.randn_like(weight).sign()
    model.embeddings.position_embeddings.data *= 1000  # One odd matrix changes nothing.
    model.save_pretrained("base")
    assert tiny.prepared("base", pictures.labelled(6)).job.train.learning_rate == rate


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_augmentation_and_dropout_depend_on_seed_step_and_example_alone(image_model, kind):
    rows = pictures.labelled(6)

    def norms(*overrides):
        fixed = ("train.steps=2", "train.batch_size=6", "train.learning_rate=0")
        return tiny.steps(tiny.train(image_model(kind), rows, *fixed, *overrides), "grad_norm")

    whole = norms()
    assert norms("compute.micro_batch_tokens=16") == pytest.approx(whole, rel=1e-5)
    first, second = norms("train.dropout=0")
    assert first != pytest.approx(second, rel=1e-4)
    first, second = norms("train.dropout=0", "data.augment=false")
    assert first == pytest.approx(second, rel=1e-5)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_from_class_folders_to_predictions_that_transformers_gives_too(image_model, lora):
    pictures.labelled(24, folder="set/train")
    test = pictures.labelled(9, seed=1, folder="set/test")
    run = tiny.train(image_model("dinov2"), "set", *QUICK, *["lora.rank=4"] * lora)
    assert run.summary["test/accuracy"] == 1
    assert tunewell.eval(run.path, "set/test")["accuracy"] == 1
    final = tunewell.merge(run.path) if lora else run
    assert final.summary.get("merge/checked_with_an_image", False) == lora

    expected = plain_logits(final.path / "model", test)[1].softmax(1).amax(1).tolist()
    model, files = tunewell.load(run.path), [row["image"] for row in test]
    for data in ("set/test", "set/test/*/*.png", files, test, [Image.open(f) for f in files],
                 [Path(f).read_bytes() for f in files], list(map(pictures.data_url, files))):  # fmt: skip
        results = model.predict(data)
        assert [result["label"] for result in results] == [row["label"] for row in test]
        assert [result["confidence"] for result in results] == pytest.approx(expected, abs=1e-4)
    assert model.predict(files[0]) == model.predict(Image.open(files[0]))
    with pytest.raises(Refused, match="none that holds images"):
        model.predict(["a text"])


@pytest.mark.integration
def test_mistakes_are_shown_audited_and_compared(image_model):
    rows, held_out = pictures.labelled(36), pictures.labelled(9, seed=1)
    rows[0]["label"] = held_out[0]["label"] = "red"  # both are blue
    more = (f"data.eval={tiny.write('eval.jsonl', held_out)}", "train.learning_rate=3e-3")
    run = tiny.train(image_model("dinov2"), rows, *more, "train.epochs=8")
    (mistake,) = map(json.loads, (run.path / "errors.jsonl").read_text().splitlines())
    assert (mistake["text"], mistake["predicted"]) == (held_out[0]["image"], "blue")
    assert (run.path / "report.html").read_text().count('<img src="data:image/jpeg;base64,') == 1
    suspect = tunewell.audit(run.path)["suspects"][0]
    assert (suspect["text"], suspect["suggested"]) == (rows[0]["image"], "blue")
    labels = [row["label"] for row in rows[::-1]]
    backwards = [row | {"label": label} for row, label in zip(rows, labels, strict=True)]
    misled = tiny.train(image_model("dinov2"), backwards, *more, "train.epochs=1")
    assert tunewell.compare(misled.path, run.path)["difference"] > 0.3


@pytest.mark.integration
def test_a_student_learns_from_images_without_labels(image_model):
    teacher = tiny.train(image_model("dinov2"), pictures.labelled(24), *QUICK)
    unlabelled = [{"image": row["image"]} for row in pictures.labelled(24, seed=1)]
    test = tiny.write("test.jsonl", pictures.labelled(9, seed=2))
    student = tiny.train(
        image_model("vit"),
        unlabelled,
        *QUICK,
        f"distill.teacher={teacher.path}",
        f"data.test={test}",
    )
    assert student.summary["test/accuracy"] == 1


def test_a_model_and_rows_that_do_not_go_together_are_refused(image_model, model):
    pictures.labelled(6)
    with pytest.raises(Refused, match="can't be an image classifier"):
        tiny.prepared(model("bert"), "photos")
    with pytest.raises(Refused, match=r"reads images, and no column.*data\.columns\.image"):
        tiny.prepared(image_model("vit"), tiny.labelled(6))
    with pytest.raises(Refused, match="classifies images, and can't be a language model"):
        tiny.prepared(image_model("vit"), tiny.exchanges(6))
    with pytest.raises(Refused, match="no linear layers to adapt"):
        tiny.prepared(image_model("resnet"), "photos", "lora.rank=2")
    with pytest.raises(Refused, match="holds images, and no label"):
        tiny.prepared(image_model("vit"), "photos/red")
    with pytest.raises(Refused, match=r"data\.augment.*takes no images"):
        tiny.prepared(model("bert"), tiny.labelled(6), "data.augment=false")
    with pytest.raises(Refused, match=r"no setting do_resise\. Did you mean do_resize"):
        tiny.prepared(image_model("vit"), "photos", "data.image_args.do_resise=false")
    with pytest.raises(Refused, match="holds images, and this model reads text only"):
        tunewell.load(model("bert", head=["a", "b"])).predict("photos/red")


@pytest.mark.skipif(bool(find_spec("timm")), reason="timm is installed")
def test_without_timm_its_models_are_refused_with_what_to_install():
    pictures.labelled(6)
    Path("base").mkdir()
    config = {"architecture": "resnet18", "num_classes": 1000, "pretrained_cfg": {}}
    Path("base/config.json").write_text(json.dumps(config))
    with pytest.raises(Refused, match=r"one of timm's models.*pip install timm"):
        tiny.prepared("./base", "photos")


def test_beside_a_text_an_image_is_read_only_by_a_model_for_images(image_model, model):
    rows = [row | {"text": "a day"} for row in pictures.labelled(6)]
    assert set(tiny.prepared(model("bert"), rows).task.roles) == {"text", "label"}
    assert set(tiny.prepared(image_model("vit"), rows).task.roles) == {"image", "label"}


def test_a_run_resumes_as_if_unbroken_but_not_after_an_image_has_changed(image_model):
    rows, steps = pictures.labelled(12), ("train.steps=4", "train.learning_rate=1e-3")
    whole = tiny.train(image_model("vit"), "photos", *steps)
    stop = {"callbacks": [interruptions.stop_after(2)]}
    with pytest.raises(KeyboardInterrupt):
        tiny.train(image_model("vit"), "photos", *steps, "name=broken", train=stop)
    shutil.copy(rows[0]["image"], "kept.png")
    pictures.picture("red", 99).save(rows[0]["image"])
    with pytest.raises(Refused, match="An image of photos has changed"):
        tunewell.resume("broken")
    shutil.copy("kept.png", rows[0]["image"])
    assert tiny.steps(tunewell.resume("broken")) == tiny.steps(whole)
