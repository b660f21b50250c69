"""A tokenizer in llama.cpp's terms. Its kind is told by what it does, and not by a hash."""

import json
import re
from typing import Any

import gguf

from tunewell.exporters.gguf import Unsupported

PROBE = "aB.c 1234"
# llama.cpp's pre-tokenizers, by the lengths of the pieces into which they split the probe.
PRE_TOKENIZERS = {
    (2, 1, 1, 5): "gpt-2",
    (2, 1, 1, 1, 1, 1, 1, 1): "smollm",
    (2, 2, 1, 3, 1): "llama-bpe",
    (2, 2, 1, 1, 1, 1, 1): "qwen2",
    (1, 1, 2, 1, 1, 1, 1, 1): "tekken",
}
NEVER_MERGED = -1e9


class Vocabulary:
    def __init__(
        self, tokenizer: Any, stop_ids: list[int], prompt_ids: list[int], has_template: bool
    ) -> None:
        """`prompt_ids` are any prompt's, as the model was trained on it."""
        if not tokenizer.is_fast:
            raise Unsupported("a tokenizer without tokenizer.json")
        self._tokenizer, self._stop_ids, self._has_template = tokenizer, stop_ids, has_template
        self._model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
        self.adds_bos = prompt_ids[0] == tokenizer.bos_token_id and self._is_only_an_opening(
            prompt_ids
        )
        self._pre_tokenizer = None
        if self._model["type"] != "BPE":
            raise Unsupported(f"a {self._model['type']} tokenizer")
        if not self._model["byte_fallback"]:
            splitter = tokenizer.backend_tokenizer.pre_tokenizer
            pieces = splitter.pre_tokenize_str(PROBE) if splitter else []
            self._pre_tokenizer = PRE_TOKENIZERS.get(tuple(len(piece) for piece, _ in pieces))
            if self._pre_tokenizer is None:
                raise Unsupported("this tokenizer's way of splitting words")

    def _is_only_an_opening(self, prompt_ids: list[int]) -> bool:
        """ChatML's BOS may be the token that opens every turn, and is then the template's."""
        return not self._has_template or prompt_ids.count(prompt_ids[0]) == 1

    def add_to(self, writer: Any, rows: int) -> None:
        tokenizer = self._tokenizer
        by_id = {index: token for token, index in tokenizer.get_vocab().items()}
        tokens = [by_id.get(index, f"[PAD{index}]") for index in range(rows)]
        added = tokenizer.added_tokens_decoder
        types = [self._type_of(index, by_id.get(index), added.get(index)) for index in range(rows)]
        if self._pre_tokenizer:
            writer.add_tokenizer_model("gpt2")
            writer.add_token_merges([" ".join(pair) for pair in self._model["merges"]])
        else:  # SentencePiece's kind, where the pair whose join scores highest is merged first
            ranks = {
                "".join(pair): rank for rank, pair in reversed([*enumerate(self._model["merges"])])
            }
            writer.add_tokenizer_model("llama")
            writer.add_token_scores(
                [-float(ranks[t]) if t in ranks else NEVER_MERGED for t in tokens]
            )
            writer.add_add_space_prefix(self._adds_a_space())
            tokens = [
                token.replace("▁", " ") if kind == gguf.TokenType.USER_DEFINED else token
                for token, kind in zip(tokens, types, strict=True)
            ]
        writer.add_tokenizer_pre(self._pre_tokenizer or "default")
        writer.add_token_list(tokens)
        writer.add_token_types(types)

        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        writer.add_bos_token_id(
            tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        )
        if tokenizer.unk_token_id is not None:
            writer.add_unk_token_id(tokenizer.unk_token_id)
        # A template prints the first of these as `eos_token`, and llama.cpp stops at all three.
        stop_ids = list(dict.fromkeys([tokenizer.eos_token_id, *self._stop_ids]))
        setters = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
        for add, token in zip(setters, stop_ids, strict=False):
            add(token)
        writer.add_array("tokenizer.ggml.eos_token_ids", stop_ids)  # for Ollama
        if self._has_template:
            writer.add_chat_template(tokenizer.get_chat_template())

    def _type_of(self, index: int, token: str | None, added: Any) -> Any:
        if token is None:
            return gguf.TokenType.UNUSED
        if added is not None:
            is_control = added.special or index in self._stop_ids
            return gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
        is_byte = not self._pre_tokenizer and re.fullmatch(r"<0x[0-9A-F]{2}>", token)
        return gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL

    def _adds_a_space(self) -> bool:
        """llama.cpp adds one after each control token, or never; some tokenizers only once."""
        opening = self._tokenizer.eos_token if self._has_template else ""
        return any(token.startswith("▁") for token in self._tokenizer.tokenize(f"{opening}a"))
