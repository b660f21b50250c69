"""Recognises the tokenizers that llama.cpp implements, by their definition in tokenizer.json.

A GGUF file holds the tokens and the merges, but only a name for the rules that prepare and split
a text. A tokenizer whose rules differ in any detail must not get that name.
"""

from typing import Any

from tunewell.exporters.gguf import Unsupported

SENTENCEPIECE = "default"  # what llama.cpp calls the splitting rules of SentencePiece's kind

_ENDING = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA_3 = _WORDS + r"|\p{N}{1,3}" + _ENDING
QWEN_2 = _WORDS + r"|\p{N}" + _ENDING
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

Step = dict[str, Any]  # a normalizer or a pre-tokenizer
_GPT_2 = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_BYTES = _GPT_2 | {"use_regex": False}
_DIGITS = {"type": "Digits", "individual_digits": True}
_NFC = {"type": "NFC"}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PREPEND = {"type": "Prepend", "prepend": "▁"}
# Gemma's. It does nothing, since the normalizer has replaced every space by then.
_SPLIT_AT_SPACES = {
    "type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False,
}  # fmt: skip


def _split(regex: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


def _metaspace(scheme: str) -> Step:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}


# llama.cpp's name, the normalizers, the pre-tokenizers, and the model's `ignore_merges`.
_KINDS: list[tuple[str, list[Step], list[Step], bool]] = [
    ("gpt-2", [], [_GPT_2], False),
    ("smollm", [], [_DIGITS, _GPT_2], False),
    ("llama-bpe", [], [_split(LLAMA_3), _BYTES], True),
    ("dbrx", [], [_split(LLAMA_3), _BYTES], False),
    ("qwen2", [], [_split(QWEN_2), _BYTES], False),
    # llama.cpp skips NFC for every Qwen, which matters only for text with decomposed accents.
    ("qwen2", [_NFC], [_split(QWEN_2), _BYTES], False),
    ("tekken", [], [_split(TEKKEN), _BYTES], True),
    (SENTENCEPIECE, [_MARK_SPACES], [], False),
    (SENTENCEPIECE, [_MARK_SPACES], [_SPLIT_AT_SPACES], False),
    (SENTENCEPIECE, [_PREPEND, _MARK_SPACES], [], False),
    *((SENTENCEPIECE, [], [_metaspace(scheme)], False) for scheme in ("first", "always", "never")),
]


def name_of(definition: dict[str, Any]) -> str:
    """Return llama.cpp's name for a tokenizer's rules, or raise `Unsupported` with the cause."""
    require_plain_bpe(definition)
    model = definition["model"]
    rules = _steps(definition["normalizer"]), _steps(definition["pre_tokenizer"])
    name = next((kind[0] for kind in _KINDS if kind[1:] == (*rules, model["ignore_merges"])), None)
    if name is None or model["byte_fallback"] != (name == SENTENCEPIECE):
        raise Unsupported("this tokenizer's way of splitting words")
    if name == SENTENCEPIECE and not _merges_every_pair(definition):
        raise Unsupported("a tokenizer with byte fallback whose merges are not SentencePiece's")
    return name


def require_plain_bpe(definition: dict[str, Any]) -> None:
    """Raise `Unsupported` for any feature, other than splitting, that a GGUF file can't state."""
    model = definition["model"]
    if model["type"] != "BPE":
        raise Unsupported(f"a {model['type']} tokenizer")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[key]:
            raise Unsupported(f"a tokenizer with {key}")
    normalizers = _steps(definition["normalizer"])
    for step in normalizers:
        if step not in (_NFC, _MARK_SPACES, _PREPEND):
            raise Unsupported(f"a tokenizer with the normalizer {step['type']}")
    for token in definition["added_tokens"]:
        options = ["lstrip", "rstrip", "single_word"]
        if _PREPEND in normalizers:  # a normalized token then matches only after a space
            options.append("normalized")
        for option in options:
            if token[option]:
                raise Unsupported(f"the token {token['content']}, which is set to {option}")


def _steps(part: Step | None) -> list[Step]:
    """Flatten a normalizer or a pre-tokenizer into its steps, without what only moves offsets."""
    if part is None:
        return []
    if part["type"] == "Sequence":
        inner = part.get("normalizers") or part.get("pretokenizers") or []
        return [step for each in inner for step in _steps(each)]
    return [{key: value for key, value in part.items() if key != "trim_offsets"}]


def _merges_every_pair(definition: dict[str, Any]) -> bool:
    """Return whether any two tokens that join into a third are a merge, as llama.cpp assumes."""
    vocabulary = definition["model"]["vocab"]
    merges = {tuple(pair) for pair in definition["model"]["merges"]}
    added = {token["content"] for token in definition["added_tokens"]}
    pieces = vocabulary.keys() - added
    for token in pieces:
        for cut in range(1, len(token)):
            left = token[:cut]
            right = token[cut:]
            if left in pieces and right in pieces and (left, right) not in merges:
                return False
    return True
