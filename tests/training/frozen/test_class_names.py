"""The names of the labels, as rows of a fitted head."""

import pytest
import torch
import torch.nn.functional as F

from tunewell.training.frozen import class_names, regression


def rows_and_names(seed, kind="single", classes=20):
    """Returns two noisy rows of each class, and names that lie nearer to the classes' centres."""
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(classes, 64, generator=generator)
    labels = torch.arange(2 * classes) % classes
    features = centres[labels] + 2 * torch.randn(len(labels), 64, generator=generator)
    if kind == "multiple":
        labels = F.one_hot(labels).bool()
    rows = regression.Rows(features, labels, torch.ones(len(labels)).double(), kind, classes)
    return rows, centres + torch.randn(classes, 64, generator=generator)


@pytest.mark.parametrize(
    "name", ["card_arrival", "CardArrival", "CARD-ARRIVAL", "card/arrival", " Card arrival"]
)
def test_any_spelling_of_a_name_gives_the_same_words(name):
    assert class_names.as_text(name) == "card arrival"


@pytest.mark.parametrize("name", ["-", "退款", "7"])
def test_a_name_without_words_stays_as_it_is(name):
    assert class_names.as_text(name) == name


def test_codes_are_told_from_words():
    for codes in (["0", "1"], ["A", "B", "C"], ["LABEL_0", "LABEL_1"], ["class A", "class B"]):
        assert class_names.are_codes(codes)
    for words in (["ham", "spam"], ["好", "坏"], ["1_refund", "2_card", "3"]):
        assert not class_names.are_codes(words)


@pytest.mark.parametrize("kind", ["single", "multiple"])
@pytest.mark.parametrize("seed", range(3))
def test_names_count_only_if_they_describe_their_own_rows(seed, kind):
    rows, names = rows_and_names(seed, kind)
    assert class_names.agreement(rows, names) > 0.9
    assert class_names.agreement(rows, names.roll(1, 0)) < class_names.LEAST_AGREEMENT


@pytest.mark.parametrize("kind", ["single", "multiple"])
def test_a_name_gets_its_own_class_from_the_head(kind):
    rows, names = rows_and_names(0, kind)
    head = regression.fit(class_names.with_names(rows, names), regression.WEAK_PENALTY)
    assert F.linear(names, head[:, :-1], head[:, -1]).argmax(1).tolist() == list(range(20))
