"""TRL as someone who wants speed sets it up: packing, Liger, flash attention and fused AdamW."""

import itertools
import json
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

ON_GPU = torch.cuda.is_available()
HAS_FLASH = ON_GPU and torch.cuda.get_device_capability()[0] >= 8


def _torchs_flash(module: Any, q: Any, k: Any, v: Any, mask: None, **given: Any) -> Any:
    """Where flash-attn is not installed, the same kernel as torch ships it.

    TRL would otherwise get a dense mask over each packed row, which is no fair peer.
    """
    q, k, v = (x.squeeze(0).transpose(0, 1).bfloat16() for x in (q, k, v))
    spans = (given[f"{name}_{side}"] for name in ("cu_seq_lens", "max_length") for side in "qk")
    mixed = torch.ops.aten._flash_attention_forward(
        q, k, v, *spans, 0.0, True, False, scale=given["scaling"]
    )[0]
    return mixed[None], None


def _load(folder: Path, method: str) -> Any:
    low = torch.bfloat16 if HAS_FLASH else torch.float16 if ON_GPU else torch.float32
    attention = "sdpa"
    if HAS_FLASH and find_spec("flash_attn"):
        attention = "flash_attention_2"
    elif HAS_FLASH:
        attention = "torchs_varlen"
        transformers.AttentionInterface.register(attention, _torchs_flash)
    in_4_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=low,
    )
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder / "model",
        dtype=torch.float32 if method == "full" else low,  # what trains is in fp32 on both sides
        attn_implementation=attention,
        use_kernels=False,  # which would come from the Hub
        device_map={"": 0 if ON_GPU else "cpu"},
        quantization_config=in_4_bits if method == "QLoRA" else None,
    )


def train(
    folder: Path,
    method: str,
    rank: int,
    length: int,
    rows: int,
    micro_batches: int,
    steps: int,
    checkpointing: bool,
) -> list[tuple[int, float]]:
    """Each step's tokens and seconds."""
    settings = trl.SFTConfig(
        str(folder / "peer"), max_steps=steps, max_length=length, packing=True,
        per_device_train_batch_size=rows, gradient_accumulation_steps=micro_batches,
        use_liger_kernel=ON_GPU, gradient_checkpointing=checkpointing, optim="adamw_torch_fused",
        bf16=HAS_FLASH, fp16=ON_GPU and not HAS_FLASH, use_cpu=not ON_GPU, report_to="none",
        save_strategy="no", logging_strategy="no", disable_tqdm=True, padding_free=HAS_FLASH,
    )  # fmt: skip
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
    )
    tokens, ends = [0], [time.perf_counter()]

    class Counting(trl.SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
            tokens[-1] += (inputs["input_ids"] != self.processing_class.pad_token_id).sum()
            return super().training_step(model, inputs, *others, **options)

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if ON_GPU:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())
            tokens.append(0)

    lines = (folder / "rows.jsonl").read_text().splitlines()
    Counting(
        _load(folder, method),
        settings,
        train_dataset=datasets.Dataset.from_list([*map(json.loads, lines)]),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder / "model"),
        peft_config=None if method == "full" else lora,
        callbacks=[Timing()],
    ).train()
    seconds = [end - start for start, end in itertools.pairwise(ends)]
    return list(zip(map(int, tokens[:-1]), seconds, strict=True))
