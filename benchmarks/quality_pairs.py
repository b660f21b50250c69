"""The peers for pairs of texts: scored pairs, retrieval and reranking. See quality_peer.py.

Each method returns a similarity for each of the pairs that `pairs_to_score` lists.
"""

import numpy as np
from scipy.stats import spearmanr
from sklearn.metrics import ndcg_score
from sklearn.preprocessing import normalize

from quality_peer import MAX_LENGTH, Work, frozen_vectors, main, ngrams, train_and_predict
from workloads import Row


def candidates_of(rows: list[Row]) -> list[list[str]]:
    """Return the passages that each query ranks: its row's own, or else all rows' positives."""
    if "negatives" in rows[0]:
        return [[*row["negatives"], row["positive"]] for row in rows]
    return [sorted({row["positive"] for row in rows})] * len(rows)


def pairs_to_score(rows: list[Row]) -> list[tuple[str, str]]:
    if "score" in rows[0]:
        return [(row["sentence1"], row["sentence2"]) for row in rows]
    ranked = zip(rows, candidates_of(rows), strict=True)
    return [(row["query"], passage) for row, passages in ranked for passage in passages]


def _distinct_texts(pairs: list[tuple[str, str]]) -> tuple[list[str], np.ndarray]:
    """Return each text once, and the indices of each pair's texts among those, as [2, pairs]."""
    texts = sorted({text for pair in pairs for text in pair})
    index = {text: number for number, text in enumerate(texts)}
    return texts, np.array([[index[text] for text in pair] for pair in pairs]).T


def tfidf(work: Work) -> np.ndarray:
    """Take cosines of TF-IDF vectors. Like a search index, it counts the scored texts' n-grams."""
    texts, (first, second) = _distinct_texts(pairs_to_score(work.scored))
    vectors = normalize(ngrams().fit_transform(texts))
    return (vectors @ vectors.T).toarray()[first, second]


def frozen(work: Work) -> np.ndarray:
    """Take cosines of the untuned model's vectors, or an untuned reranker's own scores."""
    pairs = pairs_to_score(work.scored)
    if "negatives" in work.scored[0]:
        from sentence_transformers import CrossEncoder

        return CrossEncoder(work.model, device="cpu").predict(pairs)
    texts, (first, second) = _distinct_texts(pairs)
    vectors = frozen_vectors(work.model, texts)
    return (vectors @ vectors.T)[first, second]


def trainer(work: Work) -> np.ndarray:
    """Train a regression that reads both texts of a scored pair together."""
    import transformers

    transformers.set_seed(work.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        work.model, num_labels=1
    )

    def encode(row: Row) -> Row:
        texts = row["sentence1"], row["sentence2"]
        return dict(tokenizer(*texts, truncation=True, max_length=MAX_LENGTH))

    train = [encode(row) | {"label": row["score"]} for row in work.train]
    collator = transformers.DataCollatorWithPadding(tokenizer)
    return train_and_predict(work, model, train, list(map(encode, work.scored)), collator).ravel()


def score(work: Work, similarities: np.ndarray) -> float:
    """Return Spearman's correlation for scored pairs, and nDCG@10 for queries."""
    rows = work.scored
    if "score" in rows[0]:
        return float(spearmanr([row["score"] for row in rows], similarities).statistic)
    candidates = candidates_of(rows)
    by_query = np.split(similarities, np.cumsum(list(map(len, candidates)))[:-1])
    scores = []
    for row, passages, found in zip(rows, candidates, by_query, strict=True):
        is_right = [passage == row["positive"] for passage in passages]
        scores.append(ndcg_score([is_right], [found], k=10))
    return float(np.mean(scores))


if __name__ == "__main__":
    main([tfidf, frozen, trainer], score)
