"""Writes a tokenizer, its chat template and its stop tokens into a GGUF file."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import gguf

from tunewell.errors import listed
from tunewell.exporters.gguf import Unsupported, cannot_run, chat_template, tokenizer_kinds
from tunewell.exporters.gguf.tokenizer_kinds import SENTENCEPIECE

NEVER_MERGED = -1e9
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# llama.cpp stops at these tokens whatever the file says.
_KNOWN_STOPS = (
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>",
    "<|return|>", "<|call|>", "<end_of_turn>", "<end_of_utterance>",
)  # fmt: skip


class GgufVocabulary:
    """Writes what llama.cpp needs to turn a conversation into the trained tokens.

    Args:
        tokenizer: The trained model's tokenizer, with the trained chat template.
        stop_ids: The tokens that end an answer.
        prompt_ids: The prompt "a", as the model was trained on it.
        has_template: Whether the model holds conversations.
        prompts: A few prompts as the template renders them, which show where spaces are added.

    Attributes:
        unknown: The part of the tokenizer that this class can't write, if there is one.
        adds_bos: Whether llama.cpp puts BOS before each prompt.
        opening: What the template must print first, because the tokenizer adds it in training.
    """

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: list[int],
        prompt_ids: list[int],
        has_template: bool,
        prompts: Sequence[str] = ("a",),
    ) -> None:
        self._tokenizer = tokenizer
        self._stop_ids = stop_ids
        self._has_template = has_template
        # ChatML's BOS may be the token that opens every turn, and is then the template's.
        opens_turns = has_template and prompt_ids.count(prompt_ids[0]) > 1
        self.adds_bos = prompt_ids[0] == tokenizer.bos_token_id and not opens_turns
        if not has_template and len(prompt_ids) - self.adds_bos != len(self._ids_of("a")):
            raise cannot_run("a tokenizer that puts other tokens than BOS before a text")

        self._pre_tokenizer: str | None = None
        self.unknown: str | None = None
        try:
            self._pre_tokenizer = tokenizer_kinds.name_of(self._definition())
        except Unsupported as part:
            self.unknown = str(part)
        self._adds_a_space = False
        self.opening = ""
        if self._pre_tokenizer == SENTENCEPIECE:
            self._adds_a_space, self.opening = self._choose_spacing(prompts)

    def _definition(self) -> dict[str, Any]:
        if not self._tokenizer.is_fast:
            raise Unsupported("a tokenizer without tokenizer.json")
        return dict(json.loads(self._tokenizer.backend_tokenizer.to_str()))

    def _ids_of(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])

    def is_followed_by_ollama(self, model_type: str) -> bool:
        """Return whether Ollama splits words as this tokenizer does.

        Ollama runs Qwen 3 in an engine of its own, which ignores the file's splitting rules.
        """
        return model_type not in ("qwen3", "qwen3_moe") or self._pre_tokenizer == "qwen2"

    def is_safe_to_convert(self) -> bool:
        """Whether the converter writes all of this tokenizer, if it accepts it at all.

        It knows many more splitting rules for byte-level BPE, and refuses those that it doesn't.
        """
        with suppress(Unsupported):
            definition = self._definition()
            tokenizer_kinds.require_plain_bpe(definition)
            return not definition["model"]["byte_fallback"]
        return False

    def _choose_spacing(self, prompts: Sequence[str]) -> tuple[bool, str]:
        """Find how to give llama.cpp the spaces that a tokenizer of SentencePiece's kind adds.

        llama.cpp adds one before each stretch of text between added tokens, or never. Many
        tokenizers add one only at the very start, and then the template has to print it.
        """
        added = self._tokenizer.get_added_vocab()
        used = [token for token in added if any(token in prompt for prompt in prompts)]
        pattern = "|".join(map(re.escape, sorted(used, key=len, reverse=True))) or "(?!)"

        def in_llama_cpp(prompt: str, adds_a_space: bool) -> bytes:
            pieces = filter(None, re.split(f"({pattern})", prompt))
            text = "".join(" " * (adds_a_space and piece not in added) + piece for piece in pieces)
            return text.replace("▁", " ").encode()

        trained = [self._spelled(prompt) for prompt in prompts]
        for adds_a_space, opening in ((False, ""), (True, ""), (False, " ")):
            if [in_llama_cpp(opening + prompt, adds_a_space) for prompt in prompts] == trained:
                return adds_a_space, opening
        raise cannot_run("this tokenizer's way of adding spaces within this chat template")

    def _spelled(self, text: str) -> bytes:
        """Tokenize a text, and join its tokens again with every space that was added."""
        spelled = b""
        for token in self._tokenizer.convert_ids_to_tokens(self._ids_of(text)):
            byte = _BYTE.fullmatch(token)
            spelled += bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
        return spelled

    def add_tokens_to(self, writer: Any, rows: int) -> None:
        """Write one token for each of the embedding table's `rows`, and the splitting rules."""
        assert self._pre_tokenizer is not None
        tokenizer = self._tokenizer
        by_id = {index: token for token, index in tokenizer.get_vocab().items()}
        tokens = [by_id.get(index, f"[PAD{index}]") for index in range(rows)]
        added = tokenizer.added_tokens_decoder
        types = [self._type_of(index, by_id.get(index), added.get(index)) for index in range(rows)]
        merges = self._definition()["model"]["merges"]
        if self._pre_tokenizer == SENTENCEPIECE:  # the pair whose join scores highest merges first
            ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(merges)])}
            writer.add_tokenizer_model("llama")
            writer.add_token_scores(
                [-float(ranks[t]) if t in ranks else NEVER_MERGED for t in tokens]
            )
            writer.add_add_space_prefix(self._adds_a_space)
            tokens = [
                token.replace("▁", " ") if kind == gguf.TokenType.USER_DEFINED else token
                for token, kind in zip(tokens, types, strict=True)
            ]
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_tokenizer_pre(self._pre_tokenizer)
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        if tokenizer.unk_token_id is not None:
            writer.add_unk_token_id(tokenizer.unk_token_id)

    def _type_of(self, index: int, token: str | None, added: Any) -> Any:
        if token is None:
            return gguf.TokenType.UNUSED
        if added is not None:
            is_control = added.special or index in self._stop_ids
            return gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
        is_byte = self._pre_tokenizer == SENTENCEPIECE and _BYTE.fullmatch(token)
        return gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL

    def add_prompting_to(self, writer: Any) -> None:
        """Write how a prompt is built, how its answer is chosen, and where that ends."""
        tokenizer = self._tokenizer
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        writer.add_bos_token_id(
            tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        )
        self._add_stops_to(writer)
        if self._has_template:
            writer.add_chat_template(chat_template.for_llama_cpp(tokenizer, self.opening))
        # Greedy and without a penalty, as tunewell answers unless it is asked to sample.
        writer.add_sampling_temp(0.0)
        writer.add_sampling_penalty_repeat(1.0)

    def _add_stops_to(self, writer: Any) -> None:
        """Write the stop tokens.

        llama.cpp has room for three, and gives the first to the chat template as `eos_token`.
        """
        eos_id = self._tokenizer.eos_token_id
        others = {
            self._tokenizer.convert_ids_to_tokens(index): index
            for index in self._stop_ids
            if index != eos_id
        }
        unknown = [token for token in others if token not in _KNOWN_STOPS]
        if len(unknown) > 2:
            raise cannot_run(
                f"so many stop tokens ({listed([self._tokenizer.eos_token, *unknown])})"
            )
        stop_ids = list(dict.fromkeys([eos_id, *map(others.get, unknown), *others.values()]))
        setters = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
        for add, index in zip(setters, stop_ids, strict=False):
            add(index)
        writer.add_array("tokenizer.ggml.eos_token_ids", stop_ids)  # for Ollama
