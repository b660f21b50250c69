"""Greedy answers from a language model, a few prompts at a time."""

import sys
from collections.abc import Iterator

import torch
import transformers

from tunewell.hardware.choices import Choices
from tunewell.models import loading
from tunewell.models.blueprint import Blueprint, quiet_libraries

PROMPTS_AT_ONCE = 8


class Writer:
    def __init__(
        self, blueprint: Blueprint, choices: Choices, stop_ids: list[int], max_new_tokens: int
    ) -> None:
        self._tokenizer, self._max_new_tokens = blueprint.tokenizer, max_new_tokens
        self._model = loading.for_inference(blueprint, choices.dtype).to(choices.device)
        self._two_sided = bool(blueprint.config.is_encoder_decoder)
        self.limit = blueprint.length_limit or sys.maxsize
        saved = blueprint.source.folder_with("generation_config.json")
        own = self._model.generation_config
        if (saved / "generation_config.json").is_file():
            own = transformers.GenerationConfig.from_pretrained(saved)
        self._stop_ids = loading.with_own_stops(stop_ids, own)

    def answers(self, prompts: list[list[int]]) -> Iterator[str]:
        group: list[list[int]] = []
        for prompt in prompts:
            # A prompt near the model's limit goes alone, so that it cuts no other answer short.
            tight = any(
                len(ids) + self._max_new_tokens > self.limit for ids in [*group[:1], prompt]
            )
            if len(group) == PROMPTS_AT_ONCE or (group and tight):
                yield from self._generate(group)
                group = []
            group.append(prompt)
        if group:
            yield from self._generate(group)

    def _generate(self, prompts: list[list[int]]) -> list[str]:
        side = "right" if self._two_sided else "left"
        with quiet_libraries(), torch.no_grad():
            inputs = self._tokenizer.pad(
                {"input_ids": prompts}, padding_side=side, return_tensors="pt"
            )
            start = 1 if self._two_sided else inputs["input_ids"].shape[1]
            written = self._model.generate(
                **inputs.to(self._model.device),
                do_sample=False,
                num_beams=1,
                use_cache=True,
                max_new_tokens=min(self._max_new_tokens, self.limit - start),
                eos_token_id=self._stop_ids,
                pad_token_id=self._tokenizer.pad_token_id,
            )
        texts = []
        for ids in written[:, start:].tolist():
            end = next((i for i, token in enumerate(ids) if token in self._stop_ids), len(ids))
            texts.append(self._tokenizer.decode(ids[:end], skip_special_tokens=True).strip(" "))
        return texts
