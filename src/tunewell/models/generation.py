"""Has a language model write answers, greedily, by seeded sampling or by beam search.

Most decoders go through a loop of our own, which reads a repeated prompt once and drops each answer
from the batch as it ends. Any other model goes through transformers' `generate`.
"""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from torch import Tensor

from tunewell.data.examples import Example
from tunewell.data.images.references import Picture
from tunewell.models import kv_cache

if TYPE_CHECKING:
    from tunewell.models.images import ImageProcessor

# Settings of a generation config that only `generate` applies.
_LEFT_TO_GENERATE = (
    "no_repeat_ngram_size", "min_length", "min_new_tokens", "suppress_tokens", "bad_words_ids",
    "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id", "sequence_bias",
)  # fmt: skip


@dataclass(frozen=True)
class Sampling:
    temperature: float
    seed: int  # which alone fixes the draws, whatever else is in the batch
    top_p: float = 1.0


@dataclass
class Prompt:
    ids: list[int]
    max_new_tokens: int
    sampling: Sampling | None = None  # None is greedy
    on_token: Callable[[int], bool] | None = None  # given each new token; False ends the answer
    on_end: Callable[[], None] | None = None  # called at once, while other answers may go on
    images: tuple[Picture, ...] = ()


class _Answer:
    """One answer as it grows."""

    def __init__(self, prompt: Prompt, room: int, stop_ids: list[int]) -> None:
        self.prompt, self._stop_ids = prompt, stop_ids
        self.room = min(prompt.max_new_tokens, room)
        self.ids: list[int] = []
        self.is_done = self.room < 1
        self.end_token: int | None = None
        self._random = np.random.default_rng(prompt.sampling.seed if prompt.sampling else 0)

    def draw(self) -> float:
        return self._random.random()

    def add(self, token: int) -> None:
        if self.is_done:
            return
        if token in self._stop_ids:
            self.is_done, self.end_token = True, token
        else:
            self.ids.append(token)
            goes_on = self.prompt.on_token is None or self.prompt.on_token(token)
            self.is_done = not goes_on or len(self.ids) == self.room
        if self.is_done and self.prompt.on_end:
            self.prompt.on_end()


@torch.no_grad()
def write(
    model: Any,
    prompts: list[Prompt],
    stop_ids: list[int],
    length_limit: int | None = None,
    *,
    in_step: bool = False,
    keep_end_token: bool = False,
    config: Any = None,
    images: "ImageProcessor | None" = None,
) -> list[list[int]]:
    """Returns the tokens written after each prompt.

    Args:
        length_limit: The most tokens that the model takes.
        in_step: Whether all workers must call the model equally often.
        config: A generation config, in place of the model's own.
        images: Needed if a prompt has any.
    """
    config = config or model.generation_config
    answers = []
    for prompt in prompts:
        used = 1 if model.config.is_encoder_decoder else len(prompt.ids)
        room = length_limit - used if length_limit else prompt.max_new_tokens
        answers.append(_Answer(prompt, room, stop_ids))
    is_greedy = not any(prompt.sampling for prompt in prompts)
    if model.config.is_encoder_decoder and (config.num_beams or 1) > 1 and is_greedy:
        _search_beams(model, answers, stop_ids, config, in_step)
    elif _takes_our_loop(model, config) and not in_step:
        _decode(model, answers, config.repetition_penalty or 1.0)
    else:
        _generate(model, answers, stop_ids, length_limit, config, in_step, images)
    if keep_end_token:
        return [a.ids if a.end_token is None else [*a.ids, a.end_token] for a in answers]
    return [answer.ids for answer in answers]


def without_adjustments(config: Any) -> Any:
    """A generation config under which answers follow the model's own probabilities."""
    plain = copy.deepcopy(config)
    for key in _LEFT_TO_GENERATE:
        setattr(plain, key, None)
    plain.repetition_penalty = 1.0
    return plain


def _takes_our_loop(model: Any, config: Any) -> bool:
    core = model.get_base_model() if hasattr(model, "get_base_model") else model
    if core.config.is_encoder_decoder or core.config.get_text_config() is not core.config:
        return False
    usual = transformers.GenerationMixin.prepare_inputs_for_generation
    arguments = set(inspect.signature(type(core).forward).parameters)
    return (
        type(core).prepare_inputs_for_generation is usual
        and {"position_ids", "cache", "logits_to_keep"} <= arguments
        and not any(getattr(config, key, None) for key in _LEFT_TO_GENERATE)
    )


def _pad(
    prompts: list[list[int]], filler: int, device: Any, *, left: bool
) -> tuple[Tensor, Tensor]:
    """The ids and their attention mask."""
    longest = max(map(len, prompts))
    ids, mask = np.full((len(prompts), longest), filler), np.zeros((len(prompts), longest), int)
    for row, prompt in enumerate(prompts):
        place = slice(longest - len(prompt), longest) if left else slice(len(prompt))
        ids[row, place], mask[row, place] = prompt, 1
    return torch.from_numpy(ids).to(device), torch.from_numpy(mask).to(device)


def _decode(model: Any, answers: list[_Answer], repetition_penalty: float) -> None:
    device = next(model.parameters()).device
    distinct = sorted({tuple(answer.prompt.ids) for answer in answers}, key=lambda x: (len(x), x))
    ids, mask = _pad([list(prompt) for prompt in distinct], 0, device, left=True)
    logits, cache, mask = kv_cache.prefill(model, distinct, ids, mask)
    row_of = {prompt: row for row, prompt in enumerate(distinct)}
    rows = [row_of[tuple(answer.prompt.ids)] for answer in answers]  # of the batch, by answer
    while True:
        logits = logits[rows].float()
        if repetition_penalty != 1:
            _penalize(logits, answers, repetition_penalty)
        _add_tokens(logits, answers)
        rows = [row for row, answer in zip(rows, answers, strict=True) if not answer.is_done]
        answers = [answer for answer in answers if not answer.is_done]
        if not answers:
            return
        if rows != list(range(len(mask))):
            kept = torch.tensor(rows, device=device)
            cache.reorder_cache(kept)
            mask, rows = mask[kept], list(range(len(rows)))
        ids = torch.tensor([answer.ids[-1:] for answer in answers], device=device)
        mask = torch.cat([mask, torch.ones_like(ids)], 1)
        logits, cache = kv_cache.forward(model, ids, mask, cache)


def _penalize(logits: Tensor, answers: list[_Answer], penalty: float) -> None:
    """transformers' repetition penalty, in place."""
    for row, answer in zip(logits, answers, strict=True):
        seen = list({*answer.prompt.ids, *answer.ids})
        row[seen] = torch.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)


def _add_tokens(logits: Tensor, answers: list[_Answer]) -> list[int]:
    """Chooses each answer's next token from its row of `logits`."""
    tokens = logits.argmax(-1)
    for row, answer in enumerate(answers):
        if answer.prompt.sampling and not answer.is_done:
            tokens[row] = _sample(logits[row], answer.prompt.sampling, answer.draw())
    chosen: list[int] = tokens.tolist()
    for answer, token in zip(answers, chosen, strict=True):
        answer.add(token)
    return chosen


def _sample(logits: Tensor, sampling: Sampling, uniform: float) -> Tensor:
    """The token at which the cumulative probability passes a uniform draw."""
    probs = ((logits - logits.max()) / max(sampling.temperature, 1e-6)).softmax(-1)
    if sampling.top_p < 1:
        ranked, order = probs.sort(descending=True, stable=True)
        is_beyond = ranked.cumsum(0) - ranked > sampling.top_p
        probs = probs.scatter(0, order, ranked.masked_fill(is_beyond, 0))
    cumulative = probs.cumsum(0)
    token = torch.searchsorted(cumulative, uniform * cumulative[-1:], right=True)[0]
    return token.clamp(max=len(probs) - 1)


def _search_beams(
    model: Any, answers: list[_Answer], stop_ids: list[int], config: Any, in_step: bool
) -> None:
    """transformers' beam search. An answer's tokens are known only at its end."""
    device = next(model.parameters()).device
    ids, mask = _pad([answer.prompt.ids for answer in answers], stop_ids[0], device, left=False)
    written = model.generate(
        input_ids=ids,
        attention_mask=mask,
        generation_config=config,
        do_sample=False,
        use_cache=True,
        max_new_tokens=max(1, *(answer.room for answer in answers)),
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
        synced_gpus=in_step,
    )
    for answer, tokens in zip(answers, written[:, 1:].tolist(), strict=True):
        for token in tokens:
            answer.add(token)


def _generate(
    model: Any,
    answers: list[_Answer],
    stop_ids: list[int],
    length_limit: int | None,
    config: Any,
    in_step: bool,
    images: "ImageProcessor | None",
) -> None:
    """`generate` keeps the loop, and is made to take the tokens that we choose."""
    is_decoder = not model.config.is_encoder_decoder
    longest = max(len(answer.prompt.ids) for answer in answers)
    room = max(answer.room for answer in answers)
    if is_decoder and length_limit and longest + room > length_limit:
        if len(answers) > 1 and not in_step:  # a long prompt would cut the other answers short
            for answer in answers:
                _generate(model, [answer], stop_ids, length_limit, config, in_step, images)
            return
        room = length_limit - longest

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        tokens = _add_tokens(logits, answers)
        forced = torch.full_like(logits, -torch.inf)
        for row, answer in enumerate(answers):
            forced[row, stop_ids[0] if answer.is_done else tokens[row]] = 0
        return forced

    device = next(model.parameters()).device
    ids, mask = _pad(
        [answer.prompt.ids for answer in answers], stop_ids[0], device, left=is_decoder
    )
    shown = {}
    if images:
        prompts = [Example(0, np.empty(0), images=answer.prompt.images) for answer in answers]
        for name, values in (images.inputs(prompts) | images.token_types(ids)).items():
            shown[name] = values.to(device, model.dtype if values.is_floating_point() else None)
    model.generate(
        input_ids=ids,
        attention_mask=mask,
        **shown,
        generation_config=config,
        do_sample=False,
        num_beams=1,
        use_cache=True,
        max_new_tokens=max(1, room),
        repetition_penalty=config.repetition_penalty or 1.0,
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
        logits_processor=transformers.LogitsProcessorList([choose]),
        synced_gpus=in_step,
    )
