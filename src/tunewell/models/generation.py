"""Greedy answers from a language model."""

import itertools
from typing import Any

import torch


def greedy(
    model: Any, prompts: list[list[int]], stop_ids: list[int], max_new_tokens: int, **options: Any
) -> list[list[int]]:
    """Returns the tokens written after each prompt, without the one that ends them."""
    is_encoder_decoder, longest = model.config.is_encoder_decoder, max(map(len, prompts))
    ids = torch.full((len(prompts), longest), stop_ids[0])
    mask = torch.zeros_like(ids)
    for row, prompt in enumerate(prompts):
        start = 0 if is_encoder_decoder else longest - len(prompt)  # a decoder pads on the left
        ids[row, start : start + len(prompt)] = torch.tensor(prompt)
        mask[row, start : start + len(prompt)] = 1
    device = next(model.parameters()).device
    with torch.no_grad():
        written = model.generate(
            input_ids=ids.to(device),
            attention_mask=mask.to(device),
            do_sample=False,
            num_beams=1,
            use_cache=True,
            max_new_tokens=max_new_tokens,
            eos_token_id=stop_ids,
            pad_token_id=stop_ids[0],
            **options,
        )
    first_new = 1 if is_encoder_decoder else longest
    return [
        list(itertools.takewhile(lambda token: token not in stop_ids, answer))
        for answer in written[:, first_new:].tolist()
    ]
