"""Trains what a user could train instead of tunewell, and scores it.

Usage: quality_peer.py FOLDER METHOD MODEL SEED [RATE], with the rows in FOLDER/train.jsonl and
FOLDER/scored.jsonl. It writes the score and the CPU-seconds after its imports to FOLDER/peer.json.

Each method returns a [scored rows, classes] array, in which a likelier class has a higher number.
`labels` is [rows] of class indices, or [rows, classes] of flags for multi-label data.
"""

import importlib
import json
import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_union
from sklearn.preprocessing import MultiLabelBinarizer, normalize

from quality_sets import labels_of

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
    has_images: bool
    train: list[str]  # texts, or paths of images
    labels: np.ndarray
    scored: list[str]


def _logistic_regression(train: Any, labels: np.ndarray, scored: Any) -> np.ndarray:
    model = LogisticRegression(C=10, max_iter=1000)
    if labels.ndim == 2:
        model = OneVsRestClassifier(model)
    return model.fit(train, labels).predict_proba(scored)


def tfidf(work: Work) -> np.ndarray:
    features = make_union(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
    )
    train = features.fit_transform(work.train)
    return _logistic_regression(train, work.labels, features.transform(work.scored))


def frozen(work: Work) -> np.ndarray:
    """Logistic regression on normalised vectors: a text's mean token, or an image's pooled one."""
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(work.model)
    reader = transformers.AutoImageProcessor if work.has_images else transformers.AutoTokenizer
    process = reader.from_pretrained(work.model)

    def embed(inputs: list[str]) -> torch.Tensor:
        if work.has_images:
            images = [transformers.image_utils.load_image(path) for path in inputs]
            return model(**process(images, return_tensors="pt")).pooler_output.flatten(1)
        batch = process(
            inputs, padding=True, truncation=True, max_length=MAX_LENGTH, return_tensors="pt"
        )
        # A sum will do for the mean, since the vectors are normalised.
        return (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)

    @torch.inference_mode()
    def vectors(inputs: list[str]) -> np.ndarray:
        order = np.argsort([len(each) for each in inputs])
        batches = np.array_split(order, math.ceil(len(order) / 32))
        found = torch.cat([embed([inputs[index] for index in batch]) for batch in batches])
        return normalize(found.numpy()[np.argsort(order)])

    return _logistic_regression(vectors(work.train), work.labels, vectors(work.scored))


def setfit(work: Work) -> np.ndarray:
    import datasets
    import setfit as library

    strategy = "one-vs-rest" if work.labels.ndim == 2 else None
    model = library.SetFitModel.from_pretrained(work.model, multi_target_strategy=strategy)
    arguments = library.TrainingArguments(
        str(work.folder / "theirs"),
        num_iterations=20,
        max_length=MAX_LENGTH,
        seed=work.seed,
        save_strategy="no",
        report_to="none",
    )
    rows = datasets.Dataset.from_dict({"text": work.train, "label": work.labels.tolist()})
    library.Trainer(model, arguments, rows).train()
    return model.predict_proba(work.scored, as_numpy=True)


def trainer(work: Work) -> np.ndarray:
    """Trainer with warm-up and batches by length, for 5 epochs, or up to 20 on few rows."""
    import transformers

    transformers.set_seed(work.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    is_multi_label = work.labels.ndim == 2
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        work.model,
        num_labels=work.labels.shape[1] if is_multi_label else int(work.labels.max()) + 1,
        problem_type="multi_label_classification" if is_multi_label else None,
    )

    def encode(text: str) -> dict[str, Any]:
        return dict(tokenizer(text, truncation=True, max_length=MAX_LENGTH))

    labels = (work.labels.astype(float) if is_multi_label else work.labels).tolist()
    rows = [encode(text) | {"label": label} for text, label in zip(work.train, labels, strict=True)]
    settings = {
        "output_dir": str(work.folder / "theirs"),
        "use_cpu": True,
        "report_to": "none",
    }
    arguments = transformers.TrainingArguments(
        **settings,
        learning_rate=work.rate,
        num_train_epochs=min(20, max(5, 15_000 // len(rows))),
        per_device_train_batch_size=32 if len(rows) > 5000 else 16,
        warmup_steps=0.1,
        weight_decay=0.01,
        train_sampling_strategy="group_by_length",
        save_strategy="no",
        seed=work.seed,
    )
    transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train()
    # The first Trainer would also group the scored rows by length, and so lose their order.
    in_order = transformers.TrainingArguments(**settings)
    scorer = transformers.Trainer(model, in_order, processing_class=tokenizer)
    return scorer.predict([encode(text) for text in work.scored]).predictions


def main(place: str, method: str, model: str, seed: str, rate: str = "0") -> None:
    folder = Path(place)
    train, scored = (
        [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]
        for name in ("train", "scored")
    )
    binarizer = MultiLabelBinarizer()
    labels = binarizer.fit_transform(map(labels_of, train))
    is_multi_label = isinstance(train[0]["label"], list)
    role = "image" if "image" in train[0] else "text"
    work = Work(
        folder,
        model,
        int(seed),
        float(rate),
        has_images=role == "image",
        train=[row[role] for row in train],
        labels=labels if is_multi_label else labels.argmax(1),
        scored=[row[role] for row in scored],
    )
    if method in IMPORTS:
        importlib.import_module(IMPORTS[method])
    started = time.process_time()
    outputs = {each.__name__: each for each in (tfidf, frozen, setfit, trainer)}[method](work)
    seconds = time.process_time() - started
    if is_multi_label:
        # The threshold gives as many labels a row as the training rows have. It needs no held-out
        # rows, and is far better than 0.5 on small data.
        given = outputs >= np.quantile(outputs, 1 - labels.mean())
        score = f1_score(binarizer.transform(map(labels_of, scored)), given, average="micro")
    else:
        predicted = binarizer.classes_[outputs.argmax(1)]
        score = accuracy_score([row["label"] for row in scored], predicted)
    (folder / "peer.json").write_text(json.dumps({"score": score, "seconds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
