"""Checks a GGUF file by giving llama-server and the trained model the same prompts."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from tunewell.console import say
from tunewell.data import originals
from tunewell.data.chat.conversations import Conversation, conversation_of
from tunewell.data.examples import Examples
from tunewell.data.rows import BadRow
from tunewell.errors import Failed, plural, quoted
from tunewell.exporters.gguf import llama_cpp
from tunewell.hardware.memory import LARGE
from tunewell.inference.asking import Asking
from tunewell.inference.predictor import SAMPLE_TEXTS, Predictor
from tunewell.models.generation_config import generation_config, with_own_stops
from tunewell.models.loading import model_loading
from tunewell.rendering.renderer import ChatRenderer, tokenizer_to_save
from tunewell.rendering.templates import literal
from tunewell.tasks.base import Task
from tunewell.workflows.export.rows import NO_ROWS, own_rows

PROMPTS = 8
NEW_TOKENS = 32
MAX_PROMPT_TOKENS = 512
ODD_TEXT = "It's 12345 km.\n\n  Grüße, 漢字 and 🙂!"
# The logit of llama.cpp's token may trail the trained model's best by this many standard
# deviations. A coarser quantization is made from an f16 file that has passed, and must only
# choose the same token half of the time.
TOLERANCES = {"f16": 0.05, "q8_0": 0.3}
LEAST_AGREEMENT = 0.5
Prompt = str | list[dict[str, str]]  # a text, or a conversation


class Reference:
    """The trained model, against which a GGUF file is checked."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._asking = Asking(predictor)
        self.spec = predictor.spec
        self.name = self._asking.name
        renderer = self._asking.renderer
        self.template = renderer.template if isinstance(renderer, ChatRenderer) else None
        self.tokenizer = tokenizer_to_save(self.spec.tokenizer, renderer)
        config = generation_config(self.spec)
        self.stop_ids = with_own_stops(self._asking.stop_ids, config)

    def ids_of(self, prompt: Prompt) -> list[int]:
        """Return the tokens that the trained model is given for a text or a conversation."""
        asking = self._asking
        asked = asking.of_text(prompt) if isinstance(prompt, str) else asking.of_messages(prompt)
        return list(asked.example.tokens.tolist())

    def sample_prompts(self) -> list[str]:
        """Render a short prompt and, if the template takes it, one with earlier turns."""
        if not self.template:
            return ["a"]
        question = {"role": "user", "content": "a"}
        history = [question, {"role": "assistant", "content": "b"}, question]
        prompts = [self.template.try_render(turns, prompt=True) for turns in ([question], history)]
        return [prompt for prompt in prompts if prompt]

    def tools(self) -> list[Any]:
        """Return the tool definitions in the conversations that are sampled for the check."""
        return [tool for each in self._conversations for tool in each.tools or ()]

    def check(self, file: Path, quantize: str) -> dict[str, Any]:
        """Serve a GGUF file, and compare its tokenization and greedy answers with the model's.

        Returns the metrics of the comparison, or raises `Failed` if the two disagree.
        """
        prompts = {tuple(self.ids_of(prompt)): prompt for prompt in self._prompts}
        length = MAX_PROMPT_TOKENS + 2 * NEW_TOKENS
        with llama_cpp.serving(file, length, torch.get_num_threads()) as server:
            for ids, prompt in prompts.items():
                self._check_tokens(server, prompt, list(ids))
            answers = [server.answer_greedily(list(ids), NEW_TOKENS) for ids in prompts]
        if not any(answers):
            raise Failed(f"In {quantize}, llama.cpp writes no valid text. Use `tunewell serve`.")
        for answer in answers:
            if set(answer[:-1]) & set(self.stop_ids):
                raise Failed(
                    "llama.cpp doesn't stop at a token that ends the trained model's answers."
                )
        gaps = [self._gaps(list(ids), answer) for ids, answer in zip(prompts, answers, strict=True)]
        same = sum(len(each) > 0 and not each.any() for each in gaps)
        agreement = float((torch.cat(gaps) == 0).float().mean())
        worst = float(torch.cat(gaps).max())
        tolerance = TOLERANCES.get(quantize, torch.inf)
        if self.spec.size.weights > LARGE:  # A large model's reference computes in bf16.
            tolerance *= 2
        if not worst <= tolerance or agreement < LEAST_AGREEMENT:
            fix = "Use `tunewell serve`" if quantize == "f16" else "Quantize it less"
            raise Failed(
                f"In {quantize}, only {agreement:.0%} of llama.cpp's tokens are the trained "
                f"model's choice, and ties don't explain the rest. {fix}."
            )
        say(
            f"In {quantize}, llama.cpp tokenizes {plural(len(prompts), 'prompt')} alike and gives "
            f"{same} the same greedy answer. "
            f"{agreement:.1%} of its tokens are the trained model's choice."
        )
        return {
            "prompts": len(prompts),
            "same_answers": same,
            "token_agreement": agreement,
            "largest_gap": worst,
        }

    @cached_property
    def _rows(self) -> tuple[Task, Examples, str] | None:
        return own_rows(self._predictor, PROMPTS)

    @cached_property
    def _conversations(self) -> list[Conversation]:
        if not (self.template and self._rows):
            return []
        _, examples, _ = self._rows
        conversations = []
        for position in range(len(examples)):
            cells = originals.cells_of(examples, position) or {}
            with suppress(BadRow, KeyError):
                conversations.append(conversation_of(cells, answered=False))
        return conversations

    @cached_property
    def _prompts(self) -> list[Prompt]:
        """The prompts to compare on: the run's own if possible, and one of unusual characters."""
        prompts: list[Prompt] = [
            [{"role": turn["role"], "content": turn["content"]} for turn in each.messages]
            for each in self._conversations
            if self._can_be_compared(each)
        ]
        if self._rows:
            task, examples, _ = self._rows
            for position in range(len(examples)):
                if "text" in (originals.cells_of(examples, position) or {}):
                    prompts.append(task.input_text(examples, position)[:200].strip())
        else:
            say(NO_ROWS)
        room = min(MAX_PROMPT_TOKENS, (self.spec.length_limit or MAX_PROMPT_TOKENS) - NEW_TOKENS)
        prompts = [prompt for prompt in prompts if len(self.ids_of(prompt)) < room]
        return [*(prompts or SAMPLE_TEXTS), ODD_TEXT]

    def _can_be_compared(self, conversation: Conversation) -> bool:
        """Return whether llama-server can be expected to render a conversation as tunewell does.

        It rewrites tool calls, and turns text that spells a special token into that token.
        """
        assert self.template is not None
        turns = conversation.messages
        has_calls = any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)
        return not has_calls and literal.MARK not in self.template.try_render(turns, prompt=True)

    def _check_tokens(self, server: llama_cpp.Server, prompt: Prompt, expected: list[int]) -> None:
        """Raise `Failed` unless llama-server turns a prompt into the `expected` tokens."""
        text = prompt
        if self.template:
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            text = server.ask("/apply-template", messages=turns)["prompt"]
        ids = server.ask("/tokenize", content=text, add_special=True, parse_special=True)["tokens"]
        if ids != expected:
            start = 0
            while ids[start : start + 1] == expected[start : start + 1]:
                start += 1
            theirs, ours = (
                self.spec.tokenizer.convert_ids_to_tokens(each[start : start + 3])
                for each in (ids, expected)
            )
            raise Failed(
                f"llama.cpp reads a prompt with the tokens {quoted(theirs)} where the model was "
                f"trained on {quoted(ours)}. Use `tunewell serve`."
            )

    @cached_property
    def _model(self) -> Any:
        is_large = self.spec.size.weights > LARGE
        return model_loading.for_inference(self.spec, torch.bfloat16 if is_large else torch.float32)

    @torch.no_grad()
    def _gaps(self, prompt: list[int], answer: list[int]) -> torch.Tensor:
        """Measure how far the logit of each of an answer's tokens trails the model's best one.

        The result has the shape [answer's tokens], and is in standard deviations of the logits.
        """
        if not answer:
            return torch.zeros(0)
        ids = torch.tensor([prompt + answer])
        logits = self._model(input_ids=ids).logits[0, len(prompt) - 1 : -1].float()
        chosen = logits.gather(1, ids[0, len(prompt) :, None])[:, 0]
        return (logits.amax(1) - chosen) / logits.std(1)
