"""Several labels a row, regression, class weights, and the figures for each class."""

import json

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
import transformers
from sentence_transformers import CrossEncoder
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

import tiny
import tunewell

NAMES = sorted(tiny.TOPICS)


def scored(count):
    return [
        {"query": row["anchor"], "passage": row["positive"], "score": index / 4}
        for index, row in enumerate(tiny.pairs(count))
    ]


def plain_pass(run, *sides, labels=None):
    folder = run.path / "model"
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        *sides, padding=True, return_tensors="pt"
    )
    return plain, plain(**inputs, labels=labels)


def flags(rows):
    return np.array([[name in row["labels"] for name in NAMES] for row in rows])


@pytest.mark.parametrize("case", ["multiple", "number", "weighted", "weighted multiple"])
def test_loss_and_gradient_equal_plain_transformers(model, case):
    rows = (
        scored(9)
        if case == "number"
        else tiny.tagged(8)
        if "multiple" in case
        else tiny.labelled(8)
    )
    extra = {"number": "task=classify", "multiple": "train.seed=0"}.get(
        case, "train.class_weights=balanced"
    )
    run, ours = tiny.gradient(
        model("bert"), rows, "train.dropout=0", "compute.micro_batch_tokens=30", extra
    )
    sides = [[row[key] for row in rows] for key in ("text", "query", "passage") if key in rows[0]]
    if case == "weighted":
        labels = np.array([NAMES.index(row["label"]) for row in rows])
        weights = compute_class_weight("balanced", classes=np.arange(3), y=labels)
        plain, output = plain_pass(run, *sides)
        loss = F.cross_entropy(output.logits, torch.tensor(labels), torch.tensor(weights).float())
    else:
        labels = torch.tensor(
            [row["score"] for row in rows] if case == "number" else flags(rows)
        ).float()
        plain, output = plain_pass(run, *sides, labels=labels)
        loss = output.loss
        if case == "weighted multiple":
            rarity = (1 - labels).sum(0) / labels.sum(0)
            loss = F.binary_cross_entropy_with_logits(output.logits, labels, pos_weight=rarity)
    loss.backward()
    assert tiny.steps(run) == pytest.approx([loss.item()], rel=1e-5)
    assert tiny.relative_error(ours, tiny.gradients_of(plain)) < 1e-5


@pytest.mark.parametrize(
    ("cells", "given", "expected"),
    [
        ([["b", "a"], ["c"], []], None, ["a b", "c", ""]),
        (["a, b", "c", "a", "b", ""], None, ["a b", "c", "a", "b", ""]),
        (["a|b", "b|c", "a|c", "a|b|c"], None, ["a b", "b c", "a c", "a b c"]),
        (["['a', 'b']", "[]", '["c"]'], None, ["a b", "", "c"]),
        (["0", "2", "0,1"], ["x", "y", "z"], ["x", "z", "x y"]),
        ([[0, 1, 1], [1.0, 0.0, 0.0]], ["x", "y", "z"], ["y z", "x"]),
        (["x, y;z", "z"], ["x, y", "z"], ["x, y z", "z"]),
        (["a"] * 3000 + ["b", "a;b"], None, ["a"] * 3000 + ["b", "a b"]),
    ],
)
def test_several_labels_are_read_from_lists_and_delimited_cells(model, cells, given, expected):
    rows = [{"text": "hot", "label": cell} for cell in cells]
    ready = tiny.prepared(model("bert"), rows, data={"labels": given})
    assert ready.job.data.label_type == "multiple"
    names = np.array(ready.task.targets.names)
    assert [" ".join(names[row]) for row in ready.splits["train"].labels] == expected


@pytest.mark.parametrize(
    ("cells", "kind"),
    [(["Food, drink", "Travel"], "single"), (["a|x", "a|y", "b|z"], "single"),
     (["1.1", "1.2", "2.1"] * 3, "single"), (list(range(30)), "single"),
     ([n / 4 for n in range(30)], "number")],
)  # fmt: skip
def test_the_label_type_is_guessed_with_care(model, cells, kind):
    rows = [{"text": "hot", "label": cell} for cell in cells]
    assert tiny.prepared(model("bert"), rows).job.data.label_type == kind


@pytest.mark.parametrize(
    ("cells", "key", "message"),
    [([1.5, "high"], "data.label_type=number", "line 2: the score 'high' is not a number"),
     ([1.5, "nan"], "data.label_type=number", "line 2: the score 'nan' is not a number"),
     (["a", "b", ["a", "b"]], "data.label_type=single", "line 3: the label is a list"),
     (["a,b", "a,q"], "data.labels=[a, b]", "line 2: the label 'q' is not one of the classes"),
     (["a", "b"], "train.class_weights={c: 2}", "there is no label 'c'"),
     (["a", "b"], "train.class_weights={a: -1}", "weights above 0"),
     ([n / 7 for n in range(12)], "eval.threshold=0.3", "eval.threshold has no use")],
)  # fmt: skip
def test_faults_are_named(model, cells, key, message):
    with pytest.raises(tunewell.Refused, match=message):
        tiny.prepared(model("bert"), [{"text": "hot", "label": cell} for cell in cells], key)


def test_a_new_head_starts_from_the_labels_frequencies_or_the_mean(model):
    rare = [{"text": "hot", "labels": ["common", *["rare"] * (n == 0)]} for n in range(9)]
    numbers = [{"text": "hot", "score": 100 + n} for n in range(3)]
    still = ("train.steps=1", "train.learning_rate=0")
    biases = [
        tiny.weights(tiny.train(model("bert"), r, *still))["classifier.bias"]
        for r in (rare, numbers)
    ]
    assert biases[0].sigmoid().tolist() == pytest.approx([0.95, 0.15])  # with half a row added
    assert biases[1].tolist() == [101]


@pytest.mark.parametrize("lora", [False, True])
def test_several_labels_are_predicted_and_scored_as_by_scikit_learn(model, lora):
    rows = tiny.tagged(30, seed=1)
    settings = ("train={steps: 6, learning_rate: 0.003}", "eval.threshold=0.6", *["lora={}"] * lora)
    run = tiny.train(model("bert"), tiny.tagged(24), *settings)
    _, output = plain_pass(tunewell.merge(run) if lora else run, [row["text"] for row in rows])
    true, given = flags(rows), (output.logits.sigmoid() >= 0.6).numpy()
    assert 0 < given.mean() < 1
    assert (flags(tunewell.predict(run, rows)) == given).all()
    found = tunewell.eval(run, rows, details=True)
    for average in ("macro", "micro"):
        assert found[f"{average}_f1"] == pytest.approx(
            metrics.f1_score(true, given, average=average)
        )
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(true, given))
    recalls = metrics.recall_score(true, given, average=None)
    assert [figures["recall"] for figures in found["per_class"]] == pytest.approx(recalls)


def test_eval_gives_each_classes_figures_and_the_commonest_confusions(model):
    rows = tiny.labelled(40, seed=1)
    held_out = f"data.eval={tiny.write('eval.jsonl', rows)}"
    run = tiny.train(
        model("bert"), tiny.labelled(12), "train={steps: 4, learning_rate: 0.003}", held_out
    )
    true = [row["label"] for row in rows]
    given = [NAMES[n] for n in plain_pass(run, [row["text"] for row in rows])[1].logits.argmax(1)]
    found = tunewell.eval(run, rows, details=True)
    expected = metrics.precision_recall_fscore_support(true, given, zero_division=0)
    for key, values in zip(("precision", "recall", "f1", "rows"), expected, strict=True):
        assert [figures[key] for figures in found["per_class"]] == pytest.approx(values)
    matrix = metrics.confusion_matrix(true, given) * (1 - np.eye(3, dtype=int))
    counts = [
        matrix[NAMES.index(c["label"]), NAMES.index(c["predicted"])] for c in found["confusions"]
    ]
    assert counts == [c["rows"] for c in found["confusions"]] == sorted(matrix[matrix > 0])[::-1]
    assert (
        json.loads((run.path / "evaluation.json").read_text())["confusions"] == found["confusions"]
    )


@pytest.mark.parametrize("lora", [False, True])
def test_scored_pairs_train_a_reranker_that_cross_encoder_loads(model, lora):
    rows = scored(12)
    with pytest.raises(tunewell.Refused, match=r"(?s)for classify.*for embed"):
        tiny.train(model("bert"), rows)
    run = tiny.train(model("bert"), rows, "task=classify", "train.steps=3", *["lora={}"] * lora)
    ranker = CrossEncoder(str((tunewell.merge(run) if lora else run).path / "model"))
    theirs = ranker.predict([(row["query"], row["passage"]) for row in rows])
    assert [row["value"] for row in tunewell.predict(run, rows)] == pytest.approx(theirs, abs=1e-5)
    true, found = [row["score"] for row in rows], tunewell.eval(run, rows)
    assert found["mse"] == pytest.approx(metrics.mean_squared_error(true, theirs), rel=1e-4)
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(true, theirs), rel=1e-4)
    assert found["spearman"] == pytest.approx(scipy.stats.spearmanr(true, theirs).statistic)
    assert found["pearson"] == pytest.approx(scipy.stats.pearsonr(true, theirs).statistic, abs=1e-4)
