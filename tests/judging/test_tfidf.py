import random
from pathlib import Path

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import f1_score, log_loss, mean_squared_error
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import MultiLabelBinarizer

import tiny
from tunewell.data.labels.targets import Targets
from tunewell.judging import baselines, ngrams, tfidf, verdict
from tunewell.tasks.classify import calibration, class_scores


def column(rows, name):
    return [row[name] for row in rows]


def oracle(model, rows, answers):
    features = make_union(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+"),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
    )
    return make_pipeline(features, model).fit(column(rows, "text"), answers)


def logistic(**settings):
    return LogisticRegression(C=10, solver="newton-cg", **settings)


def noisy(count, seed):
    rows = tiny.labelled(count, seed)
    return [row | {"label": "low"} if index % 7 == 1 else row for index, row in enumerate(rows)]


def prepared(model, train, test, *keys):
    return tiny.prepared(model("bert"), train, f"data.test={tiny.write('test.jsonl', test)}", *keys)


def measured(ready, seconds=2):
    return tfidf.measure(ready.task, ready.splits, "test", seconds)


def test_a_run_that_loses_to_tfidf_says_so_with_scikit_learns_score(model):
    train, test = noisy(60, 0), noisy(70, 1)
    keys = "train={steps: 1, learning_rate: 0}", f"data.test={tiny.write('test.jsonl', test)}"
    run = tiny.train(model("llama"), train, *keys)
    fitted = oracle(logistic(), train, column(train, "label"))
    expected = fitted.score(column(test, "text"), column(test, "label"))
    assert run.summary["baseline/tfidf"] == pytest.approx(expected)
    lead = expected - run.summary["test/accuracy"]
    for file in ("log.txt", "report.html"):
        said = (run.path / file).read_text()
        assert f"TF-IDF with a linear model gets {expected:.4f}." in said
        assert f"TF-IDF beats it by {lead:.4f}, which is more than noise." in said


@pytest.mark.parametrize("classes", [2, 3])
def test_the_loss_is_scikit_learns_with_class_weights(model, classes):
    names = sorted(tiny.TOPICS)[:classes]
    train, test = ([row for row in noisy(90, seed) if row["label"] in names] for seed in (0, 1))
    ready = prepared(model, train, test, "eval.metric=loss", "train.class_weights=balanced")
    fitted = oracle(logistic(class_weight="balanced"), train, column(train, "label"))
    expected = log_loss(column(test, "label"), fitted.predict_proba(column(test, "text")))
    assert measured(ready).score == pytest.approx(expected, rel=0.01)


def test_a_number_is_fitted_by_ridge_regression(model):
    train, test = (
        [{"text": row["text"], "score": len(row["text"]) / 7} for row in noisy(60, seed)]
        for seed in (0, 1)
    )
    predicted = oracle(Ridge(), train, column(train, "score")).predict(column(test, "text"))
    expected = mean_squared_error(column(test, "score"), predicted)
    assert measured(prepared(model, train, test)).score == pytest.approx(expected, rel=0.01)


def test_thresholds_come_from_the_evaluation_rows_and_leave_the_runs_alone(model):
    train, held_out, test = (tiny.tagged(60, seed) for seed in range(3))
    held_out = [row | {"labels": row["labels"][:1]} for row in held_out]  # for a high threshold
    keys = f"data.eval={tiny.write('eval.jsonl', held_out)}", "eval.metric=micro_f1"
    ready = prepared(model, train, test, *keys)
    ready.task.targets.thresholds = [0.01] * 3
    flags = MultiLabelBinarizer().fit(column(train, "labels")).transform
    fitted = oracle(OneVsRestClassifier(logistic()), train, flags(column(train, "labels")))
    true = flags(column(held_out, "labels")).astype(bool)
    bars = calibration.fit_thresholds(
        fitted.predict_proba(column(held_out, "text")), true, "micro_f1"
    )
    given = fitted.predict_proba(column(test, "text")) >= bars
    expected = f1_score(flags(column(test, "labels")), given, average="micro")
    assert measured(ready).score == pytest.approx(expected, abs=0.005) and expected < 0.98
    assert ready.task.targets.thresholds == [0.01] * 3


def test_a_sample_is_seeded_and_too_small_a_one_is_left_out(model):
    ready = prepared(model, noisy(200, 0), noisy(10, 1), "eval.metric=loss")
    first, second = measured(ready, 0.008), measured(ready, 0.008)
    assert 50 <= first.sample_size < 200 and first.score == second.score
    assert measured(ready).sample_size is None
    with pytest.raises(baselines.LeftOut, match="too long"):
        measured(ready, 0.001)


def test_a_sample_has_every_class_in_its_share():
    labels = np.repeat([0, 1, 3], [900, 99, 1])
    order = baselines.stratified_order(labels, "single", 0)
    assert sorted(order) == list(range(1000))
    assert np.bincount(labels[order[:100]]).tolist() == [89, 10, 0, 1]
    flags = np.eye(4, dtype=bool)[labels] | [True, False, False, False]
    assert flags[baselines.stratified_order(flags, "multiple", 0)[:3]].sum(0).tolist() == [
        3,
        1,
        0,
        1,
    ]


def test_rows_whose_file_has_gone_and_token_ids_are_decoded(model):
    train, test = tiny.labelled(60), tiny.labelled(20, 1)
    ready = prepared(model, train, test)
    Path("train.jsonl").unlink()
    encode = ready.task.tokenizer.encode
    score = measured(ready).score
    as_ids = (
        [{"input_ids": encode(row["text"]), "label": row["label"]} for row in rows]
        for rows in (train, test)
    )
    assert measured(prepared(model, *as_ids)).score == score > 0.9


def test_a_pair_is_judged_by_what_its_texts_share(model):
    rng = random.Random(0)
    rows = []
    for index in range(90):
        first, other = (" ".join(rng.sample(tiny.WORDS, 3)) for _ in range(2))
        rows.append(
            {"text": first, "text_pair": [first, other][index % 2], "label": "ab"[index % 2]}
        )
    assert measured(prepared(model, rows[:60], rows[60:])).score > 0.9


def test_a_users_metric_scores_it_and_may_fail(model):
    Path("own.py").write_text(
        "def count(predictions, references):\n    return len(predictions) / (len(references) - 5)\n"
    )
    train, key = tiny.labelled(60), "eval.metric=own.py:count"
    assert measured(prepared(model, train, tiny.labelled(10, 1), key)).score == 2
    with pytest.raises(baselines.LeftOut, match="could not be scored"):
        measured(prepared(model, train, tiny.labelled(5, 1), key))


@pytest.mark.parametrize(
    ("texts", "labels", "asked", "expected"),
    [
        (["这个手机很好用", "这个手机太差了"], [0, 2], ["电脑很好", "电脑差"], [0, 2]),
        (["!!!", "???"], [2, 1], ["?", "!"], [1, 2]),
        (["", " "], [1, 1], ["anything", ""], [1, 1]),
    ],
)
def test_texts_without_words_and_classes_without_rows(texts, labels, asked, expected):
    train, others = ([(text,) for text in each] for each in (texts, asked))
    logits = ngrams.fit_and_predict(train, np.array(labels), "single", 3, None, others)
    assert logits.argmax(1).tolist() == expected and np.isfinite(logits).all()


@pytest.mark.parametrize(
    ("best_step", "frozen", "expected"),
    [
        (0, 0.9, "Training did not beat its starting point"),
        (5, 0.95, "The frozen model beats it by 0.0500, which is within the interval"),
        (5, 1.0, "The frozen model beats it by 0.1000, beyond the interval"),
        (5, 0.8, None),
    ],
)
def test_the_verdict_says_when_training_did_not_beat_the_frozen_model(
    model, best_step, frozen, expected
):
    ready = prepared(model, tiny.labelled(9), tiny.labelled(40, 1))
    test = ready.splits["test"]
    logits = np.eye(3)[(test.labels + (np.arange(40) < 4)) % 3]
    evaluation = ready.task.evaluate(lambda *_: logits, test)
    found = verdict.judge(
        ready.task, ready.splits, "test", evaluation, {}, [], best_step, frozen=frozen
    )
    assert f"The frozen model with a fitted head gets {frozen:.4f}." in found.lines()[1]
    said = [line for line in found.findings if "frozen" in line]
    assert [line[: len(expected or "")] for line in said] == ([expected] if expected else [])


@pytest.mark.parametrize("kind", ["single", "multiple"])
def test_a_class_that_is_never_predicted_is_named(kind):
    true, predicted = np.array([0, 1, 2, 2, 3]), np.array([0, 1, 0, 1, 1])
    labels = true if kind == "single" else np.eye(4, dtype=bool)[true]
    logits = 2 * np.eye(4)[predicted] - 1
    (finding,) = class_scores.evaluate(logits, labels, Targets(kind, list("abcd")), None).findings
    assert finding.startswith("It never predicts 'c' (2 rows). Add")
