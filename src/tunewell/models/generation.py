"""Greedy answers from a language model."""

from typing import Any

import torch


def greedy(
    model: Any, prompts: list[list[int]], stop_ids: list[int], most: int, **options: Any
) -> list[list[int]]:
    """The tokens written after each prompt, up to `most`, without the one that ends them."""
    is_encoder_decoder, longest = model.config.is_encoder_decoder, max(map(len, prompts))
    ids = torch.full((len(prompts), longest), stop_ids[0])
    mask = torch.zeros_like(ids)
    for row, prompt in enumerate(prompts):
        span = slice(len(prompt)) if is_encoder_decoder else slice(longest - len(prompt), None)
        ids[row, span], mask[row, span] = torch.tensor(prompt), 1
    device = next(model.parameters()).device
    with torch.no_grad():
        written = model.generate(
            input_ids=ids.to(device),
            attention_mask=mask.to(device),
            do_sample=False,
            num_beams=1,
            use_cache=True,
            max_new_tokens=most,
            eos_token_id=stop_ids,
            pad_token_id=stop_ids[0],
            **options,
        )
    answers = written[:, 1 if is_encoder_decoder else longest :].tolist()
    return [a[: next((i for i, t in enumerate(a) if t in stop_ids), len(a))] for a in answers]
