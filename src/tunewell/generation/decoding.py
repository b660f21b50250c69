"""Decodes one batch of prompts: greedily, by seeded sampling, or by beam search.

Most decoders run in a loop of our own, which reads a repeated prompt once and drops each sequence
from the batch as soon as it ends. Any other model runs in transformers' `generate`.

Both choose tokens in the same way, from the model's own logits. Only beam search follows the
penalties of a generation config, and a run saves none.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from torch import Tensor

from tunewell.data.examples import Example
from tunewell.generation import kv_cache
from tunewell.generation.generator import Completion, FinishReason, Prompt
from tunewell.generation.sampling import penalize_repetition, sample
from tunewell.models.adapters import core_of
from tunewell.models.generation_config import MAX_NEW_TOKENS, with_own_stops, without_adjustments

if TYPE_CHECKING:
    from tunewell.models.media.base import MediaProcessor


class _Sequence:
    """One prompt's completion while it is being generated."""

    def __init__(
        self, prompt: Prompt, room: int, stop_ids: list[int], forced_token: int | None
    ) -> None:
        """Start a completion of at most `room` tokens.

        A `forced_token`, such as a language code, is generated first. It takes up room, but is not
        part of the completion.
        """
        self.prompt = prompt
        self.room = room
        self.forced_token = forced_token  # None once it has been generated
        self.ids: list[int] = []
        self.completion: Completion | None = None
        self._stop_ids = stop_ids
        self._random = np.random.default_rng(prompt.sampling.seed if prompt.sampling else 0)
        if room < 1:
            self.finish("length")

    @property
    def is_done(self) -> bool:
        return self.completion is not None

    def draw(self) -> float:
        """Return this sequence's next uniform random number."""
        return self._random.random()

    def add(self, token: int) -> None:
        """Append the next token, and finish if it is the last. A finished sequence ignores it."""
        if self.is_done:
            return
        if self.forced_token is not None:
            self.forced_token = None
            self.room -= 1
        elif token in self._stop_ids:
            self.finish("stop", token)
        else:
            self.ids.append(token)
            if self.prompt.on_token and not self.prompt.on_token(token):
                self.finish("cancelled")
        if len(self.ids) == self.room:
            self.finish("length")

    def finish(self, reason: FinishReason, stop_token: int | None = None) -> Completion:
        """End the sequence for this reason, unless it has ended already. Return its completion."""
        if self.completion is None:
            self.completion = Completion(self.ids, reason, stop_token)
            if self.prompt.on_finish:
                self.prompt.on_finish(self.completion)
        return self.completion


@torch.no_grad()
def decode(
    model: Any,
    prompts: Sequence[Prompt],
    length_limit: int | None = None,
    *,
    default_max_new_tokens: int = MAX_NEW_TOKENS,
    lockstep: bool = False,
    config: Any = None,
    media: "MediaProcessor | None" = None,
) -> list[Completion]:
    """Generate a completion for each prompt, all in one batch.

    Args:
        prompts: They must have the same `stop_ids`. The generation config's end tokens are added.
        length_limit: The most tokens that the model takes.
        default_max_new_tokens: For the prompts that set no `max_new_tokens`.
        lockstep: Whether all workers must call the model equally often, as a sharded one needs.
        config: A generation config to use in place of the model's own.
        media: The model's image processor, which is needed if a prompt has images.
    """
    config = config or model.generation_config
    (template_stop_ids,) = {tuple(prompt.stop_ids) for prompt in prompts}
    stop_ids = with_own_stops(list(template_stop_ids), config)
    is_encoder_decoder = model.config.is_encoder_decoder
    forced_token = config.forced_bos_token_id if is_encoder_decoder else None
    sequences = []
    for prompt in prompts:
        room = prompt.max_new_tokens or default_max_new_tokens
        if length_limit:
            # An encoder-decoder's completion follows only the decoder's start token.
            used = 1 if is_encoder_decoder else len(prompt.ids)
            room = min(room, length_limit - used)
        sequences.append(_Sequence(prompt, room, stop_ids, forced_token))

    # A prompt's way of decoding never depends on the other prompts of its batch.
    has_beams = is_encoder_decoder and (config.num_beams or 1) > 1
    searched: list[_Sequence] = []
    others: list[_Sequence] = []
    for sequence in sequences:
        is_plain = not sequence.prompt.sampling and sequence.prompt.repetition_penalty == 1
        if has_beams and is_plain:
            searched.append(sequence)
        else:
            others.append(sequence)
    if searched:
        with _only_config(model, config):
            _search_beams(model, searched, stop_ids, lockstep)
    if others and _takes_our_loop(model) and not lockstep:
        _run_our_loop(model, others)
    elif others:
        with (
            _only_config(model, without_adjustments(config)),
            _positions_within(model, length_limit),
        ):
            _run_transformers_loop(model, others, stop_ids, length_limit, lockstep, media)

    # A sequence is still unfinished only if its batch's padding has used up the model's length.
    return [sequence.finish("length") for sequence in sequences]


@contextmanager
def _only_config(model: Any, config: Any) -> Iterator[None]:
    """Make transformers' `generate` follow this generation config and no other.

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
    """Clamp the position ids to the model's length limit.

    transformers' `generate` keeps running a finished sequence until the batch's last one has
    finished, and on a sharded model until every worker's has. Its positions could pass the limit.
    """

    def clamp(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if length_limit and kwargs.get("position_ids") is not None:
            kwargs["position_ids"] = kwargs["position_ids"].clamp(max=length_limit - 1)

    with core_of(model).register_forward_pre_hook(clamp, with_kwargs=True):
        yield


def _takes_positions(model: Any) -> bool:
    """Return whether the model's forward pass accepts position ids."""
    return "position_ids" in inspect.signature(type(core_of(model)).forward).parameters


def _takes_our_loop(model: Any) -> bool:
    """Return whether the model is a text decoder whose inputs need no preparation of its own."""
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
    """Pad token ids to one length. Return them and their attention mask, as [prompts, longest]."""
    longest = max(map(len, prompts))
    ids = np.full((len(prompts), longest), filler)
    mask = np.zeros((len(prompts), longest), int)
    for row, prompt in enumerate(prompts):
        place = slice(longest - len(prompt), longest) if left else slice(len(prompt))
        ids[row, place] = prompt
        mask[row, place] = 1
    return torch.from_numpy(ids).to(device), torch.from_numpy(mask).to(device)


def _run_our_loop(model: Any, sequences: list[_Sequence]) -> None:
    """Generate until all sequences are done, and drop each from the batch when it finishes."""
    device = next(model.parameters()).device
    distinct = sorted(
        {tuple(sequence.prompt.ids) for sequence in sequences}, key=lambda x: (len(x), x)
    )
    ids, mask = _pad([list(prompt) for prompt in distinct], 0, device, left=True)
    logits, cache, mask = kv_cache.prefill(model, distinct, ids, mask)
    row_of = {prompt: row for row, prompt in enumerate(distinct)}
    # Each sequence's row in the batch. Those with the same prompt share one for their first token.
    rows = [row_of[tuple(sequence.prompt.ids)] for sequence in sequences]
    while True:
        _add_tokens(logits[rows].float(), sequences, is_decoder=True)
        rows = [row for row, sequence in zip(rows, sequences, strict=True) if not sequence.is_done]
        sequences = [sequence for sequence in sequences if not sequence.is_done]
        if not sequences:
            return
        if rows != list(range(len(mask))):
            kept = torch.tensor(rows, device=device)
            cache.reorder_cache(kept)
            mask = mask[kept]
            rows = list(range(len(rows)))
        ids = torch.tensor([sequence.ids[-1:] for sequence in sequences], device=device)
        mask = torch.cat([mask, torch.ones_like(ids)], 1)
        logits, cache = kv_cache.forward(model, ids, mask, cache)


def _add_tokens(logits: Tensor, sequences: list[_Sequence], is_decoder: bool) -> list[int]:
    """Choose each sequence's next token, add it to the sequence, and return all the choices.

    `logits` has the shape [sequences, vocabulary].
    """
    for row, sequence in enumerate(sequences):
        if sequence.prompt.repetition_penalty != 1:
            seen = {*sequence.ids, *(sequence.prompt.ids if is_decoder else ())}
            penalize_repetition(logits[row], list(seen), sequence.prompt.repetition_penalty)
    tokens = logits.argmax(-1)
    for row, sequence in enumerate(sequences):
        if sequence.forced_token is not None:
            tokens[row] = sequence.forced_token
        elif sequence.prompt.sampling and not sequence.is_done:
            tokens[row] = sample(logits[row], sequence.prompt.sampling, sequence.draw())
    chosen: list[int] = tokens.tolist()
    for sequence, token in zip(sequences, chosen, strict=True):
        sequence.add(token)
    return chosen


def _search_beams(
    model: Any, sequences: list[_Sequence], stop_ids: list[int], lockstep: bool
) -> None:
    """Generate with transformers' beam search. The tokens are known only when it has ended."""
    device = next(model.parameters()).device
    ids, mask = _pad(
        [sequence.prompt.ids for sequence in sequences], stop_ids[0], device, left=False
    )
    generated = model.generate(
        input_ids=ids,
        attention_mask=mask,
        do_sample=False,
        use_cache=True,
        max_new_tokens=max(1, *(sequence.room for sequence in sequences)),
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
        synced_gpus=lockstep,
    )
    for sequence, tokens in zip(sequences, generated[:, 1:].tolist(), strict=True):
        for token in tokens:
            sequence.add(token)


def _run_transformers_loop(
    model: Any,
    sequences: list[_Sequence],
    stop_ids: list[int],
    length_limit: int | None,
    lockstep: bool,
    media: "MediaProcessor | None",
) -> None:
    """Generate in the loop of transformers' `generate`, but choose the tokens ourselves."""
    is_decoder = not model.config.is_encoder_decoder
    longest = max(len(sequence.prompt.ids) for sequence in sequences)
    room = max(sequence.room for sequence in sequences)
    # A model that is given no positions counts the padding too, so that a long prompt would cut
    # the other sequences short.
    counts_padding = is_decoder and not _takes_positions(model)
    if counts_padding and length_limit and longest + room > length_limit:
        if len(sequences) > 1 and not lockstep:
            for sequence in sequences:
                _run_transformers_loop(model, [sequence], stop_ids, length_limit, lockstep, media)
            return
        room = length_limit - longest

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        """Return logits of the shape [sequences, vocabulary] that allow only our choices."""
        tokens = _add_tokens(logits, sequences, is_decoder)
        forced = torch.full_like(logits, -torch.inf)
        for row, sequence in enumerate(sequences):
            forced[row, stop_ids[0] if sequence.is_done else tokens[row]] = 0
        return forced

    device = next(model.parameters()).device
    ids, mask = _pad(
        [sequence.prompt.ids for sequence in sequences], stop_ids[0], device, left=is_decoder
    )
    media_inputs = {}
    if media:
        prompts = [Example(0, np.empty(0), media=sequence.prompt.media) for sequence in sequences]
        for name, values in (media.inputs(prompts) | media.token_types(ids)).items():
            media_inputs[name] = values.to(
                device, model.dtype if values.is_floating_point() else None
            )
    model.generate(
        input_ids=ids,
        attention_mask=mask,
        **media_inputs,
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
