"""Trains what a user could train instead of tunewell, and scores it.

Usage: quality_peer.py FOLDER METHOD MODEL SEED [RATE], with the rows in FOLDER/train.jsonl and
FOLDER/scored.jsonl. It writes the score and the CPU-seconds after its imports to FOLDER/peer.json.

The other tasks' peers, in quality_pairs.py and quality_tags.py, are run in the same way.

Each method here returns a [scored rows, classes] array, with higher numbers for likelier classes.
`labels` is [rows] of class indices, or [rows, classes] of flags for multi-label data.
"""

import importlib
import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import FeatureUnion, make_union
from sklearn.preprocessing import MultiLabelBinarizer, normalize

from quality_sets import labels_of
from workloads import Row

MAX_LENGTH = 256
IMPORTS = {
    "frozen": "transformers.modeling_utils",
    "setfit": "setfit",
    "trainer": "transformers.trainer",
}


@dataclass
class Work:
    folder: Path
    model: str
    seed: int
    rate: float
    train: list[Row]
    scored: list[Row]


def inputs_of(rows: list[Row]) -> list[str]:
    """Return the rows' texts, or the paths of their images."""
    return [row["image"] if "image" in row else row["text"] for row in rows]


def _labels(rows: list[Row]) -> np.ndarray:
    flags = MultiLabelBinarizer().fit_transform(map(labels_of, rows))
    return flags if isinstance(rows[0]["label"], list) else flags.argmax(1)


def logistic_regression(train: Any, labels: np.ndarray, scored: Any) -> np.ndarray:
    model = LogisticRegression(C=10, max_iter=1000)
    if labels.ndim == 2:
        model = OneVsRestClassifier(model)
    return model.fit(train, labels).predict_proba(scored)


def ngrams() -> FeatureUnion:
    """Return TF-IDF features of words and of characters, which are still to be fitted."""
    return make_union(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
    )


def tfidf(work: Work) -> np.ndarray:
    features = ngrams()
    train = features.fit_transform(inputs_of(work.train))
    scored = features.transform(inputs_of(work.scored))
    return logistic_regression(train, _labels(work.train), scored)


def frozen_vectors(name: str, inputs: list[str], are_images: bool = False) -> np.ndarray:
    """Return a normalised vector for each input: a text's mean token, or an image's pooled one."""
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(name)
    reader = transformers.AutoImageProcessor if are_images else transformers.AutoTokenizer
    process = reader.from_pretrained(name)

    @torch.inference_mode()
    def embed(inputs: list[str]) -> torch.Tensor:
        if are_images:
            images = [transformers.image_utils.load_image(path) for path in inputs]
            return model(**process(images, return_tensors="pt")).pooler_output.flatten(1)
        batch = process(
            inputs, padding=True, truncation=True, max_length=MAX_LENGTH, return_tensors="pt"
        )
        # A sum will do for the mean, since the vectors are normalised.
        return (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)

    order = np.argsort([len(each) for each in inputs])
    batches = np.array_split(order, math.ceil(len(order) / 32))
    found = torch.cat([embed([inputs[index] for index in batch]) for batch in batches])
    return normalize(found.numpy()[np.argsort(order)])


def frozen(work: Work) -> np.ndarray:
    vectors = frozen_vectors(
        work.model, inputs_of(work.train + work.scored), "image" in work.train[0]
    )
    train, scored = np.split(vectors, [len(work.train)])
    return logistic_regression(train, _labels(work.train), scored)


def setfit(work: Work) -> np.ndarray:
    import datasets
    import setfit as library

    labels = _labels(work.train)
    strategy = "one-vs-rest" if labels.ndim == 2 else None
    model = library.SetFitModel.from_pretrained(work.model, multi_target_strategy=strategy)
    arguments = library.TrainingArguments(
        str(work.folder / "theirs"),
        num_iterations=20,
        max_length=MAX_LENGTH,
        seed=work.seed,
        save_strategy="no",
        report_to="none",
    )
    rows = datasets.Dataset.from_dict({"text": inputs_of(work.train), "label": labels.tolist()})
    library.Trainer(model, arguments, rows).train()
    return model.predict_proba(inputs_of(work.scored), as_numpy=True)


def train_and_predict(
    work: Work, model: Any, train: list[Row], scored: list[Row], collator: Any
) -> np.ndarray:
    """Run Trainer on tokenized rows, and return its outputs for the `scored` ones.

    It has warm-up and batches by length, and trains for 5 epochs, or up to 20 on few rows. Like
    tunewell, it computes in bf16 if the CPU has instructions for that.
    """
    import torch
    import transformers

    settings = {
        "output_dir": str(work.folder / "theirs"),
        "use_cpu": True,
        "bf16": bool(torch.cpu.get_capabilities().get("avx512_bf16")),
        "report_to": "none",
    }
    arguments = transformers.TrainingArguments(
        **settings,
        learning_rate=work.rate,
        num_train_epochs=min(20, max(5, 15_000 // len(train))),
        per_device_train_batch_size=32 if len(train) > 5000 else 16,
        warmup_steps=0.1,
        weight_decay=0.01,
        train_sampling_strategy="group_by_length",
        save_strategy="no",
        seed=work.seed,
    )
    transformers.Trainer(model, arguments, collator, train).train()
    # The first Trainer would also group the scored rows by length, and so lose their order.
    in_order = transformers.TrainingArguments(**settings)
    return transformers.Trainer(model, in_order, collator).predict(scored).predictions


def trainer(work: Work) -> np.ndarray:
    import transformers

    transformers.set_seed(work.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    labels = _labels(work.train)
    is_multi_label = labels.ndim == 2
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        work.model,
        num_labels=labels.shape[1] if is_multi_label else int(labels.max()) + 1,
        problem_type="multi_label_classification" if is_multi_label else None,
    )

    def encode(row: Row) -> Row:
        return dict(tokenizer(row["text"], truncation=True, max_length=MAX_LENGTH))

    answers = (labels.astype(float) if is_multi_label else labels).tolist()
    train = [encode(row) | {"label": each} for row, each in zip(work.train, answers, strict=True)]
    collator = transformers.DataCollatorWithPadding(tokenizer)
    return train_and_predict(work, model, train, list(map(encode, work.scored)), collator)


def score(work: Work, outputs: np.ndarray) -> float:
    """Return the accuracy, or for multi-label data the micro-F1."""
    binarizer = MultiLabelBinarizer()
    flags = binarizer.fit_transform(map(labels_of, work.train))
    if not isinstance(work.train[0]["label"], list):
        predicted = binarizer.classes_[outputs.argmax(1)]
        return accuracy_score([row["label"] for row in work.scored], predicted)
    # The threshold gives as many labels a row as the training rows have. It needs no held-out
    # rows, and is far better than 0.5 on small data.
    given = outputs >= np.quantile(outputs, 1 - flags.mean())
    return f1_score(binarizer.transform(map(labels_of, work.scored)), given, average="micro")


def main(methods: list[Callable[[Work], Any]], judge: Callable[[Work, Any], float]) -> None:
    """Run the one of the `methods` that the command line names, and have its outputs judged."""
    place, method, model, seed, *rate = sys.argv[1:]
    folder = Path(place)
    train, scored = (
        [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]
        for name in ("train", "scored")
    )
    work = Work(folder, model, int(seed), float(rate[0]) if rate else 0.0, train, scored)
    if method in IMPORTS:
        importlib.import_module(IMPORTS[method])
    started = time.process_time()
    outputs = {each.__name__: each for each in methods}[method](work)
    seconds = time.process_time() - started
    result = {"score": judge(work, outputs), "seconds": seconds}
    (folder / "peer.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main([tfidf, frozen, setfit, trainer], score)
