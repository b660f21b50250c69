"""A classifier and a vision-language model, on photos of clothes."""

import pytest

import tunewell

pytestmark = [pytest.mark.slow, pytest.mark.timeout(0)]


def test_dinov2_reaches_90_percent_with_the_defaults(data):
    run = tunewell.train(model="facebook/dinov2-small", data={"train": data / "clothing"})
    print(run.summary)
    assert run.summary["test/accuracy"] >= 0.9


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
