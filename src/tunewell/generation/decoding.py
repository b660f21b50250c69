"""Has a language model write answers, greedily, by seeded sampling or by beam search.

Most decoders go through a loop of our own, which reads a repeated prompt once and drops each answer
from the batch as it ends. Any other model goes through transformers' `generate`.

Both choose tokens in the same way, from the model's own logits. Only beam search follows the
penalties of a generation config, and a run saves none.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from torch import Tensor

from tunewell.data.examples import Example
from tunewell.data.media.base import MediaFile
from tunewell.generation import kv_cache
from tunewell.models.adapters import core_of
from tunewell.models.generation_config import with_own_stops, without_adjustments

if TYPE_CHECKING:
    from tunewell.models.media.images import ImageProcessor


@dataclass(frozen=True)
class Sampling:
    temperature: float
    seed: int  # which alone fixes the draws, whatever else is in the batch
    top_p: float = 1.0
    top_k: int | None = None
    min_p: float = 0.0  # as a share of the likeliest token's probability


@dataclass
class Prompt:
    ids: list[int]
    max_new_tokens: int
    sampling: Sampling | None = None  # None is greedy
    on_token: Callable[[int], bool] | None = None  # given each new token; False ends the answer
    on_end: Callable[[], None] | None = None  # called at once, while other answers may go on
    media: tuple[MediaFile, ...] = ()
    repetition_penalty: float = 1.0  # as in transformers, for the prompt's and the answer's tokens


class _Answer:
    """One answer as it grows."""

    def __init__(self, prompt: Prompt, room: int, stop_ids: list[int], first: int | None) -> None:
        """`first` is a token, such as a language code, that is forced and is not part of `ids`."""
        self.prompt, self._stop_ids = prompt, stop_ids
        self.forced = first  # None once it has been written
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
        if self.forced is not None:
            self.forced = None
            self.room -= 1
            self.is_done = self.room == 0
        elif token in self._stop_ids:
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
    lockstep: bool = False,
    keep_end_token: bool = False,
    config: Any = None,
    media: "ImageProcessor | None" = None,
) -> list[list[int]]:
    """Returns the tokens written after each prompt.

    Args:
        stop_ids: The template's end tokens. Those of the generation config end an answer too.
        length_limit: The most tokens that the model takes.
        lockstep: Whether all workers must call the model equally often.
        config: A generation config, in place of the model's own.
        images: Needed if a prompt has any.
    """
    config = config or model.generation_config
    stop_ids = with_own_stops(stop_ids, config)
    is_encoder_decoder = model.config.is_encoder_decoder
    first = config.forced_bos_token_id if is_encoder_decoder else None
    answers = []
    for prompt in prompts:
        used = 1 if is_encoder_decoder else len(prompt.ids)
        room = length_limit - used if length_limit else prompt.max_new_tokens
        answers.append(_Answer(prompt, room, stop_ids, first))

    # A prompt's way of decoding never depends on the other prompts of its batch.
    has_beams = is_encoder_decoder and (config.num_beams or 1) > 1
    searched: list[_Answer] = []
    others: list[_Answer] = []
    for answer in answers:
        is_plain = not answer.prompt.sampling and answer.prompt.repetition_penalty == 1
        (searched if has_beams and is_plain else others).append(answer)
    if searched:
        with _only_config(model, config):
            _search_beams(model, searched, stop_ids, lockstep)
    if others and _takes_our_loop(model) and not lockstep:
        _decode(model, others)
    elif others:
        with (
            _only_config(model, without_adjustments(config)),
            _positions_within(model, length_limit),
        ):
            _generate(model, others, stop_ids, length_limit, lockstep, media)

    if keep_end_token:
        return [a.ids if a.end_token is None else [*a.ids, a.end_token] for a in answers]
    return [answer.ids for answer in answers]


@contextmanager
def _only_config(model: Any, config: Any) -> Iterator[None]:
    """Have `generate` follow this config and no other.

    Passing a config is not enough: `generate` fills in what that leaves unset from the model's own.
    """
    core = core_of(model)
    own = core.generation_config
    core.generation_config = config
    try:
        yield
    finally:
        core.generation_config = own


@contextmanager
def _positions_within(model: Any, length_limit: int | None) -> Iterator[None]:
    """Keep positions within the model's limit, where `generate` goes on after an answer's end.

    It does so until the batch's last answer ends, and on a sharded model until every worker's has.
    """

    def clamp(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if length_limit and kwargs.get("position_ids") is not None:
            kwargs["position_ids"] = kwargs["position_ids"].clamp(max=length_limit - 1)

    with core_of(model).register_forward_pre_hook(clamp, with_kwargs=True):
        yield


def _takes_positions(model: Any) -> bool:
    return "position_ids" in inspect.signature(type(core_of(model)).forward).parameters


def _takes_our_loop(model: Any) -> bool:
    core = core_of(model)
    if core.config.is_encoder_decoder or core.config.get_text_config() is not core.config:
        return False
    usual = transformers.GenerationMixin.prepare_inputs_for_generation
    arguments = set(inspect.signature(type(core).forward).parameters)
    return (
        type(core).prepare_inputs_for_generation is usual
        and {"position_ids", "cache", "logits_to_keep"} <= arguments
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


def _decode(model: Any, answers: list[_Answer]) -> None:
    device = next(model.parameters()).device
    distinct = sorted({tuple(answer.prompt.ids) for answer in answers}, key=lambda x: (len(x), x))
    ids, mask = _pad([list(prompt) for prompt in distinct], 0, device, left=True)
    logits, cache, mask = kv_cache.prefill(model, distinct, ids, mask)
    row_of = {prompt: row for row, prompt in enumerate(distinct)}
    rows = [row_of[tuple(answer.prompt.ids)] for answer in answers]  # of the batch, by answer
    while True:
        _add_tokens(logits[rows].float(), answers, is_decoder=True)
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


def _penalize(logits: Tensor, seen: list[int], penalty: float) -> None:
    """Apply transformers' repetition penalty to one row of logits, in place."""
    values = logits[seen]
    logits[seen] = torch.where(values < 0, values * penalty, values / penalty)


def _add_tokens(logits: Tensor, answers: list[_Answer], is_decoder: bool) -> list[int]:
    """Chooses each answer's next token from its row of `logits`."""
    for row, answer in enumerate(answers):
        if answer.prompt.repetition_penalty != 1:
            seen = {*answer.ids, *(answer.prompt.ids if is_decoder else ())}
            _penalize(logits[row], list(seen), answer.prompt.repetition_penalty)
    tokens = logits.argmax(-1)
    for row, answer in enumerate(answers):
        if answer.forced is not None:
            tokens[row] = answer.forced
        elif answer.prompt.sampling and not answer.is_done:
            tokens[row] = _sample(logits[row], answer.prompt.sampling, answer.draw())
    chosen: list[int] = tokens.tolist()
    for answer, token in zip(answers, chosen, strict=True):
        answer.add(token)
    return chosen


def _sample(logits: Tensor, sampling: Sampling, uniform: float) -> Tensor:
    """Return the token at which the cumulative probability passes a uniform draw.

    The cuts come in transformers' order: top_k, top_p, min_p.
    """
    logits = (logits - logits.max()) / max(sampling.temperature, 1e-6)
    if sampling.top_k and sampling.top_k < len(logits):
        least = logits.topk(sampling.top_k).values[-1]
        logits = logits.masked_fill(logits < least, -torch.inf)
    probs = logits.softmax(-1)
    if sampling.top_p < 1:
        ranked, order = probs.sort(descending=True, stable=True)
        is_beyond = ranked.cumsum(0) - ranked > sampling.top_p
        probs = probs.scatter(0, order, ranked.masked_fill(is_beyond, 0))
    if sampling.min_p:
        probs = probs.masked_fill(probs < sampling.min_p * probs.max(), 0)
    cumulative = probs.cumsum(0)
    token = torch.searchsorted(cumulative, uniform * cumulative[-1:], right=True)[0]
    return token.clamp(max=len(probs) - 1)


def _search_beams(model: Any, answers: list[_Answer], stop_ids: list[int], lockstep: bool) -> None:
    """transformers' beam search. An answer's tokens are known only at its end."""
    device = next(model.parameters()).device
    ids, mask = _pad([answer.prompt.ids for answer in answers], stop_ids[0], device, left=False)
    written = model.generate(
        input_ids=ids,
        attention_mask=mask,
        do_sample=False,
        use_cache=True,
        max_new_tokens=max(1, *(answer.room for answer in answers)),
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
        synced_gpus=lockstep,
    )
    for answer, tokens in zip(answers, written[:, 1:].tolist(), strict=True):
        for token in tokens:
            answer.add(token)


def _generate(
    model: Any,
    answers: list[_Answer],
    stop_ids: list[int],
    length_limit: int | None,
    lockstep: bool,
    media: "ImageProcessor | None",
) -> None:
    """`generate` keeps the loop, and is made to take the tokens that we choose."""
    is_decoder = not model.config.is_encoder_decoder
    longest = max(len(answer.prompt.ids) for answer in answers)
    room = max(answer.room for answer in answers)
    # A model that is given no positions counts the padding too, so that a long prompt would cut
    # the other answers short.
    counts_padding = is_decoder and not _takes_positions(model)
    if counts_padding and length_limit and longest + room > length_limit:
        if len(answers) > 1 and not lockstep:
            for answer in answers:
                _generate(model, [answer], stop_ids, length_limit, lockstep, media)
            return
        room = length_limit - longest

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        tokens = _add_tokens(logits, answers, is_decoder)
        forced = torch.full_like(logits, -torch.inf)
        for row, answer in enumerate(answers):
            forced[row, stop_ids[0] if answer.is_done else tokens[row]] = 0
        return forced

    device = next(model.parameters()).device
    ids, mask = _pad(
        [answer.prompt.ids for answer in answers], stop_ids[0], device, left=is_decoder
    )
    shown = {}
    if media:
        prompts = [Example(0, np.empty(0), media=answer.prompt.media) for answer in answers]
        for name, values in (media.inputs(prompts) | media.token_types(ids)).items():
            shown[name] = values.to(device, model.dtype if values.is_floating_point() else None)
    model.generate(
        input_ids=ids,
        attention_mask=mask,
        **shown,
        do_sample=False,
        num_beams=1,
        forced_bos_token_id=None,  # `choose` forces it
        use_cache=True,
        max_new_tokens=max(1, room),
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
        logits_processor=transformers.LogitsProcessorList([choose]),
        synced_gpus=lockstep,
    )
