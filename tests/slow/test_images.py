"""A classifier and a vision-language model, on photos of clothes."""

import pytest
import transformers
from PIL import Image

import tunewell

pytestmark = [pytest.mark.slow, pytest.mark.timeout(0)]
DINOV2 = "facebook/dinov2-small"


def accuracy_of_trainer(data, rate):
    """On all the training images, for three epochs in steps of 8, as tunewell's defaults have it."""
    processor = transformers.AutoImageProcessor.from_pretrained(DINOV2)
    names = sorted(path.name for path in (data / "clothing/train").iterdir())
    train, test = (
        [
            {"pixel_values": processor(Image.open(file))["pixel_values"][0], "label": names.index(file.parent.name)}
            for file in sorted(data.glob(f"clothing/{split}/*/*.jpg"))
        ]
        for split in ("train", "test")
    )  # fmt: skip
    transformers.set_seed(0)
    model = transformers.AutoModelForImageClassification.from_pretrained(
        DINOV2, num_labels=len(names)
    )
    arguments = transformers.TrainingArguments(
        "theirs",
        learning_rate=rate,
        warmup_steps=0.1,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=train)
    trainer.train()
    logits, labels, _ = trainer.predict(test)
    return float((logits.argmax(1) == labels).mean())


def test_dinov2_with_the_defaults_does_as_well_as_a_tuned_trainer(data):
    run = tunewell.train(model=DINOV2, data={"train": data / "clothing"})
    theirs = {rate: accuracy_of_trainer(data, rate) for rate in (5e-6, 2e-5)}
    print(run.summary, theirs)
    assert run.summary["test/accuracy"] >= min(0.9, max(theirs.values()))


def test_smolvlm_learns_to_name_the_clothes(data):
    run = tunewell.train(
        model="HuggingFaceTB/SmolVLM-256M-Instruct",
        task="sft",
        data={
            "train": {"path": data / "clothing/train", "limit": 160},
            "eval": {"path": data / "clothing/test", "limit": 40},
            "prompt_prefix": "Name this piece of clothing.",
            "image_args": {"do_image_splitting": False},
        },
        lora={},
        train={"epochs": 1, "batch_size": 4},
        eval={"metric": "exact_match"},
    )
    print(run.summary)
    assert run.summary["eval/exact_match"] > 0.5 > run.summary["before/eval/exact_match"]
