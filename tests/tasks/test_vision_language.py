import json
from pathlib import Path

import pytest
import torch
import transformers

import pictures
import tiny
import tunewell
from tunewell.errors import Refused

TOWERS = ("vision", "visual", "projector", "connector")


def in_tower(name):
    return any(word in name for word in TOWERS)


def plain_loss(model, processor, rows):
    """The mean over the replies' tokens, each row on its own."""
    total, count = 0, 0
    for row in rows:
        inputs = pictures.plain_inputs(processor, row)
        labels = torch.full_like(inputs["input_ids"], -100)
        for turns in range(2, len(row["messages"]) + 1, 2):
            so_far = {"messages": row["messages"][:turns], "images": row["images"][: turns // 2]}
            start = pictures.plain_inputs(processor, so_far, prompt=True)["input_ids"].shape[1]
            end = pictures.plain_inputs(processor, so_far)["input_ids"].shape[1] - 1  # a line break
            labels[0, start:end] = inputs["input_ids"][0, start:end]
        targets = int((labels != -100).sum())
        total, count = total + model(**inputs, labels=labels).loss * targets, count + targets
    return total / count


@pytest.mark.parametrize("vision", [False, True], ids=["frozen", "vision"])
@pytest.mark.parametrize("kind", pictures.VISION_LANGUAGE)
@pytest.mark.integration
def test_the_loss_and_gradient_on_mixed_rows_equal_plain_transformers(image_model, kind, vision):
    rows, folder = pictures.conversations(6), image_model(kind)
    tokens = f"compute.micro_batch_tokens={64 if vision else 2048}"  # then some have no image
    run, ours = tiny.gradient(folder, rows, f"train.vision={vision}", tokens)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    for name, weight in model.named_parameters():
        weight.requires_grad_(vision or not in_tower(name))
    loss = plain_loss(model, pictures.processor_of(folder), rows)
    loss.backward()
    assert tiny.steps(run) == pytest.approx([loss.item()], rel=1e-5)
    assert tiny.relative_error(ours, tiny.gradients_of(model)) < 1e-4
    assert any(map(in_tower, ours)) == vision


@pytest.mark.parametrize(
    ("kind", "vision"), list(zip(pictures.VISION_LANGUAGE, [False, True] * 2, strict=True))
)
@pytest.mark.integration
def test_an_adapter_merges_and_answers_as_plain_transformers_does(image_model, kind, vision):
    rows = pictures.conversations(4)
    run = tiny.train(
        image_model(kind), rows, "lora.rank=2", f"train.vision={vision}", "train.steps=2",
        "train.learning_rate=1e-2", "train.warmup=0", "data.eval=train.jsonl", "eval.samples=4",
    )  # fmt: skip
    assert any(map(in_tower, tiny.weights(run))) == vision
    assert (run.path / "report.html").read_text().count("<img src=") == 3
    merged = tunewell.merge(run.path)
    assert merged.summary["merge/checked_with_an_image"]

    model = transformers.AutoModelForImageTextToText.from_pretrained(merged.path / "model")
    processor, expected = pictures.processor_of(merged.path / "model"), []
    for row in rows:
        inputs = pictures.plain_inputs(processor, row, prompt=True)
        ids = model.generate(**inputs, max_new_tokens=5, do_sample=False)[0]
        expected.append(
            processor.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        )
    results = tunewell.predict(run.path, "train.jsonl", max_new_tokens=5)
    assert [result["text"].strip() for result in results] == [text.strip() for text in expected]
    loss = tunewell.eval(run.path, "train.jsonl")["loss"]
    assert loss == pytest.approx(plain_loss(model, processor, rows).item(), rel=1e-4)
    question = rows[0]["messages"][0]["content"][1]["text"]
    answer = tunewell.chat(run.path, max_new_tokens=5)(question, rows[0]["images"])
    assert "".join(answer).strip() == expected[0].strip()


def asked(content, **columns):
    return {
        "messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "red"}],
        **columns,
    }


def with_part(**part):
    return asked([part, {"type": "text", "text": "a day"}])


def test_every_spelling_gives_the_same_example(image_model):
    Path("set").mkdir()
    pictures.picture("red").save("set/a b.png")
    url = pictures.data_url("set/a b.png")
    turns = [{"from": "human", "value": "<image>\na day"}, {"from": "gpt", "value": "red"}]
    spellings = [
        with_part(type="image") | {"images": ["a b.png"]},
        with_part(type="image", image="a b.png"),
        with_part(type="image_url", image_url={"url": url}),
        with_part(type="image_url", image_url={"url": Path("set/a b.png").absolute().as_uri()}),
        with_part(type="input_image", image_url="a b.png"),
        asked("<image>a day", images=["a b.png"]),
        asked("a day", image={"bytes": url.partition(",")[2], "path": None}),
        {"conversations": turns, "image": "a b.png"},
        {"instruction": "a day", "output": "red", "photo": "a b.png"},
    ]
    seen = set()
    for row in spellings:
        (example,) = tiny.examples(
            tiny.prepared(image_model("llava"), tiny.write("set/rows.jsonl", [row]))
        )
        (picture,) = example.media
        seen.add((example.tokens.tobytes(), example.fields["loss_mask"].tobytes(), picture.digest))
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (asked("<image><image>a", images=["a.png"]), "places for 2 images, and the row lists 1"),
        (with_part(type="image"), "places for 1 image, and the row lists 0"),
        (asked("<image>a"), "the text holds <image>, and the row has no image"),
        (with_part(type="image", path="b.png"), "the image 'b.png' is missing"),
        (with_part(type="image_url", image_url={"url": "https://example.invalid/a.png"}), "fetches nothing"),
        (with_part(type="video", path="a.mp4"), "a part of type 'video'"),
    ],
)  # fmt: skip
def test_a_bad_row_is_named(image_model, row, message):
    pictures.picture("red").save("a.png")
    with pytest.raises(Refused, match=f"train.jsonl, line 2: .*{message}"):
        tiny.prepared(image_model("llava"), [asked("a"), row])


def test_images_are_never_dropped_without_a_word(image_model, model):
    pictures.picture("red").save("a.png")
    row = with_part(type="image", path="a.png")
    with pytest.raises(Refused, match="holds an image, and this job reads text only"):
        tiny.prepared(model("llama"), [row])
    with pytest.raises(Refused, match="can't see the images of these rows"):
        tiny.prepared(
            model("llama"),
            [asked("a", pic="a.png")],
            "data.columns={messages: messages, image: pic}",
        )
    with pytest.raises(Refused, match="holds an image, and this job reads text only"):
        tiny.prepared(
            image_model("llava"), [{"prompt": row["messages"][:1], "chosen": "a", "rejected": "b"}]
        )
    with pytest.raises(Refused, match="teacher is shown no images"):
        tiny.prepared(image_model("llava"), [row], f"distill.teacher={image_model('llava')}")
    late = [asked(f"a {number}") for number in range(2100)] + [asked("a", images=["a.png"])]
    assert tiny.prepared(image_model("llava"), late).facts["images"] == 1


def test_a_text_beside_an_image_is_a_caption_only_to_a_model_that_sees(image_model, model):
    rows = [{"image": row["image"], "text": row["label"]} for row in pictures.labelled(3)]
    assert set(tiny.prepared(image_model("llava"), rows, "task=sft").task.roles) == {
        "image",
        "response",
    }
    assert set(tiny.prepared(model("llama"), rows, "task=sft").task.roles) == {"text"}


@pytest.mark.parametrize("loss_on", ["response", "all"])
def test_no_cut_goes_through_an_image_and_none_is_learned(image_model, loss_on):
    row, folder = pictures.conversations(3)[2], image_model("llava")
    (whole,) = tiny.examples(tiny.prepared(folder, [row]))
    feature = transformers.AutoConfig.from_pretrained(folder).image_token_id
    end = whole.media[1].end
    for limit, images in [(end - 16, 1), (end - 8, 1), (end - 1, 1), (len(whole) - 1, 2)]:
        ready = tiny.prepared(folder, [row], f"data.max_length={limit}", f"data.loss_on={loss_on}")
        (example,) = tiny.examples(ready)
        assert (len(example.media), (example.tokens == feature).sum()) == (images, 16 * images)
        assert not example.fields["loss_mask"][example.tokens == feature].any()
        assert ready.facts["truncated"] == 1


def test_plan_counts_the_tokens_of_images_up_to_their_cap(image_model):
    pictures.picture("red", size=(2048, 64)).save("wide.png")
    job = (
        f"model={image_model('qwen2_5_vl')}",
        f"data.train={tiny.write('a.jsonl', [asked('a', image='wide.png')])}",
    )
    usual, small = (
        tunewell.plan(*job, "data.max_length=256", *more)
        for more in ([], ["data.max_image_size=512"])
    )
    assert usual["tokens"] - small["tokens"] == (1024 * 32 - 512 * 16) / 16**2


@pytest.mark.integration
def test_class_folders_teach_a_model_to_name_images_and_its_settings_are_saved(image_model):
    pictures.labelled(24)
    test = pictures.labelled(6, seed=1, folder="new")
    run = tiny.train(
        image_model("idefics3"), "photos", "task=sft", "data.prompt_prefix=Colour", "train.epochs=15",
        "data.image_args.do_image_splitting=false", "train.learning_rate=1e-2",
    )  # fmt: skip
    assert pictures.processor_of(run.path / "model").image_processor.do_image_splitting is False
    assert (
        json.loads((run.path / "model/generation_config.json").read_text())["prompt_prefix"]
        == "Colour"
    )
    assert [result["text"] for result in tunewell.predict(run.path, "new")] == [
        r["label"] for r in test
    ]
