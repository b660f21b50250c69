"""Generation metrics, which compare generated texts with one or more references each."""

import numpy as np
import regex
import sacrebleu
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


def generation_metrics(
    texts: list[str], references: list[list[str]], positions: np.ndarray
) -> dict[str, RowScores]:
    """Score generated texts by exact match, chrF, BLEU and ROUGE-L.

    Each text has one or more references. `positions` holds the example that each text belongs to.
    """
    pairs = list(zip(texts, references, strict=True))
    bleu = BLEU(tokenize=_bleu_tokenizer(references), force=True)
    chrf = CHRF()
    matches = [text in true for text, true in pairs]
    chrf_counts = [_chrf_counts(chrf, text, true) for text, true in pairs]
    bleu_counts = [_bleu_counts(bleu, text, true) for text, true in pairs]
    rouge = [max(rouge_l(text, each) for each in true) for text, true in pairs]
    return {
        "exact_match": RowScores.of("share", positions, values=np.array(matches)),
        "chrf": RowScores.of("chrf", positions, counts=np.array(chrf_counts)),
        "bleu": RowScores.of("bleu", positions, counts=np.array(bleu_counts)),
        "rouge_l": RowScores.of("mean", positions, values=np.array(rouge)),
    }


def _bleu_counts(bleu: BLEU, text: str, references: list[str]) -> list[int]:
    """Return BLEU's statistics of one text, which add up over a corpus.

    They are the text's length, the reference's length, the matching n-grams of each order, and all
    n-grams of each order.
    """
    score = bleu.corpus_score([text], [[each] for each in references])
    return [score.sys_len, score.ref_len, *score.counts, *score.totals]


def _chrf_counts(chrf: CHRF, text: str, references: list[str]) -> list[int]:
    """Return chrF's statistics of one text, which add up over a corpus.

    For each order of n-grams they are the counts in the text, in the best reference, and in both.
    """
    # sacrebleu has no public way to get these, so pyproject.toml bounds its version.
    (counts,) = chrf._extract_corpus_statistics([text], [[each] for each in references])
    if len(counts) != 3 * chrf.char_order:
        raise RuntimeError(f"sacrebleu {sacrebleu.__version__} has changed chrF's statistics")
    return list(counts)


def _bleu_tokenizer(references: list[list[str]]) -> str:
    """Choose the sacrebleu tokenizer that suits the references' script."""
    text = "".join(true[0] for true in references)
    if len(regex.findall(f"[{_OTHER_UNSPACED}]", text)) > len(text) / 10:
        return "char"
    if len(regex.findall(_HAN, text)) > len(text) / 10:
        return "zh"
    return "13a"


def rouge_l(text: str, reference: str) -> float:
    """Return ROUGE-L: the F1 score of the longest common subsequence of two texts' words.

    In a script without spaces, each character counts as a word.
    """
    generated = _WORD.findall(text.casefold())
    true = _WORD.findall(reference.casefold())
    if not generated or not true:
        return float(text == reference)
    return 2 * _longest_common_subsequence(generated, true) / (len(generated) + len(true))


def _longest_common_subsequence(first: list[str], second: list[str]) -> int:
    """Return the length of the longest common subsequence of two lists of words.

    The bits of one integer hold a row of the usual table (Allison and Dix, 1986).
    """
    places: dict[str, int] = {}
    for index, word in enumerate(first):
        places[word] = places.get(word, 0) | 1 << index
    row = 0
    for word in second:
        candidates = row | places.get(word, 0)
        row = candidates & ~(candidates - (row << 1 | 1))
    return row.bit_count()
