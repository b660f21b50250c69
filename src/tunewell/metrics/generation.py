"""Scores written answers against one or more true answers each."""

import numpy as np
import regex
from sacrebleu.metrics import BLEU, CHRF

from tunewell.metrics.row_scores import RowScores

# Scripts that put no space between words.
_HAN = r"\p{Han}"
_OTHER_UNSPACED = r"\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_WORD = regex.compile(
    rf"[[{_HAN}{_OTHER_UNSPACED}]&&[\p{{L}}\p{{N}}]]\p{{M}}*"
    rf"|[[\p{{L}}\p{{M}}\p{{N}}]--[{_HAN}{_OTHER_UNSPACED}]]+",
    regex.VERSION1,
)


def score_answers(
    answers: list[str], references: list[list[str]], positions: np.ndarray
) -> dict[str, RowScores]:
    pairs = list(zip(answers, references, strict=True))
    matches = np.array([answer in true for answer, true in pairs])
    rouge = np.array([max(rouge_l(answer, each) for each in true) for answer, true in pairs])
    scores = {"exact_match": RowScores.of("share", positions, values=matches)}
    bleu = BLEU(tokenize=_bleu_tokenizer(references), force=True)
    for name, metric in {"chrf": CHRF(), "bleu": bleu}.items():
        # sacrebleu's own counts of n-grams, which add up over answers.
        counts = [
            metric._extract_corpus_statistics([answer], [[each] for each in true])[0]
            for answer, true in pairs
        ]
        scores[name] = RowScores.of(name, positions, counts=np.array(counts))
    return scores | {"rouge_l": RowScores.of("mean", positions, values=rouge)}


def _bleu_tokenizer(references: list[list[str]]) -> str:
    text = "".join(true[0] for true in references)
    if len(regex.findall(f"[{_OTHER_UNSPACED}]", text)) > len(text) / 10:
        return "char"
    return "zh" if len(regex.findall(_HAN, text)) > len(text) / 10 else "13a"


def rouge_l(answer: str, reference: str) -> float:
    """The F1 of the longest common subsequence of words; of characters, in an unspaced script."""
    written, true = (_WORD.findall(text.casefold()) for text in (answer, reference))
    if not written or not true:
        return float(answer == reference)
    return 2 * _longest_common_subsequence(written, true) / (len(written) + len(true))


def _longest_common_subsequence(first: list[str], second: list[str]) -> int:
    """Its length. One integer's bits hold a row of the usual table (Allison and Dix, 1986)."""
    places: dict[str, int] = {}
    for index, word in enumerate(first):
        places[word] = places.get(word, 0) | 1 << index
    row = 0
    for word in second:
        candidates = row | places.get(word, 0)
        row = candidates & ~(candidates - (row << 1 | 1))
    return row.bit_count()
