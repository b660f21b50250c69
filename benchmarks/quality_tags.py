"""The peers for tagging. See quality_peer.py.

Each method returns a [words, tags] array for all the scored words, with the tags in sorted order.
"""

from typing import Any

import numpy as np
from scipy import sparse
from seqeval.metrics import f1_score
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

from quality_peer import Work, logistic_regression, main, train_and_predict
from workloads import Row

IGNORED = -100  # the label of a token that has no loss


def _tags(rows: list[Row]) -> list[str]:
    return [tag for row in rows for tag in row["tags"]]


def _fit_and_predict(work: Work, features: Any) -> np.ndarray:
    """Fit a logistic regression, given a row of features for each training and scored word."""
    tags = np.array(_tags(work.train))
    outputs = logistic_regression(features[: len(tags)], tags, features[len(tags) :])
    # On few rows it would hardly ever find an entity. So the probability of `O` is lowered, until
    # as many words are in entities as in the training rows.
    outside = sorted(set(tags)).index("O")
    odds = np.delete(outputs, outside, 1).max(1) / outputs[:, outside]
    outputs[:, outside] *= np.quantile(odds, np.mean(tags == "O"))
    return outputs


def tfidf(work: Work) -> np.ndarray:
    """Describe a word by its character n-grams, its capitals, and the words on either side."""
    words, contexts = [], []
    for row in work.train + work.scored:
        padded = ["", *row["tokens"], ""]
        for before, word, after in zip(padded, padded[1:], padded[2:], strict=False):
            words.append(word)
            capitals = [
                f"{at}:{each[:1].isupper()}" for at, each in enumerate((before, word, after))
            ]
            contexts.append([f"before:{before.lower()}", f"after:{after.lower()}", *capitals])
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5)).fit_transform(words)
    neighbours = TfidfVectorizer(analyzer=list).fit_transform(contexts)
    return _fit_and_predict(work, sparse.hstack([characters, neighbours], "csr"))


def _encode(tokenizer: Any, row: Row) -> tuple[Row, list[int]]:
    """Tokenize a row, and find each word's first token. A word that has none takes token 0."""
    encoded = tokenizer(row["tokens"], is_split_into_words=True, truncation=True)
    words = encoded.word_ids()
    firsts = [words.index(word) if word in words else 0 for word in range(len(row["tokens"]))]
    return dict(encoded), firsts


def frozen(work: Work) -> np.ndarray:
    """Describe a word by the normalised vector of its first token."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    model = transformers.AutoModel.from_pretrained(work.model)
    rows = [_encode(tokenizer, row) for row in work.train + work.scored]
    order = sorted(range(len(rows)), key=lambda index: len(rows[index][0]["input_ids"]))
    vectors = {}
    for start in range(0, len(order), 32):
        batch = order[start : start + 32]
        inputs = tokenizer.pad([rows[index][0] for index in batch], return_tensors="pt")
        with torch.inference_mode():
            states = model(**inputs).last_hidden_state.numpy()
        vectors |= {index: own[rows[index][1]] for index, own in zip(batch, states, strict=True)}
    in_order = np.concatenate([vectors[index] for index in range(len(rows))])
    return _fit_and_predict(work, normalize(in_order))


def trainer(work: Work) -> np.ndarray:
    import transformers

    transformers.set_seed(work.seed)
    names = sorted(set(_tags(work.train)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        work.model, num_labels=len(names)
    )
    train = []
    for row in work.train:
        inputs, firsts = _encode(tokenizer, row)
        labels = np.full(len(inputs["input_ids"]), IGNORED)
        labels[firsts] = [names.index(tag) for tag in row["tags"]]
        train.append(inputs | {"labels": labels.tolist()})
    scored, firsts = zip(*(_encode(tokenizer, row) for row in work.scored), strict=True)
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    logits = train_and_predict(work, model, train, list(scored), collator)
    return np.concatenate([own[places] for own, places in zip(logits, firsts, strict=True)])


def score(work: Work, outputs: np.ndarray) -> float:
    """Return the F1 of whole entities."""
    names = np.array(sorted(set(_tags(work.train))))
    ends = np.cumsum([len(row["tags"]) for row in work.scored])
    predicted = [tags.tolist() for tags in np.split(names[outputs.argmax(1)], ends[:-1])]
    return float(f1_score([row["tags"] for row in work.scored], predicted))


if __name__ == "__main__":
    main([tfidf, frozen, trainer], score)
