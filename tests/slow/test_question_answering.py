"""Extractive question answering on English XQuAD, which is a part of SQuAD 1.1's development set."""

import pytest

import tunewell

pytestmark = [pytest.mark.slow, pytest.mark.timeout(0)]


def test_a_published_model_scores_as_with_the_usual_post_processing(data):
    """The reference is plain transformers: 384 tokens, stride 128, 20 best, at most 30 tokens."""
    model = "distilbert/distilbert-base-cased-distilled-squad"
    scores = tunewell.eval(model, data / "xquad/xquad.en.json", "compute.precision=fp32")
    assert scores["rows"] == 1190
    assert scores["exact_match"] == pytest.approx(0.7000, abs=0.003)
    assert scores["f1"] == pytest.approx(0.8148, abs=0.003)
