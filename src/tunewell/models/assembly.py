"""From a blueprint to a checked network on its device, in its precision."""

import copy
import gc
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tunewell.data.examples import Example
from tunewell.errors import first_line
from tunewell.hardware.choices import Choices, block_length
from tunewell.job.schema import Lora
from tunewell.models import adapters, blocks, fast, hollow, quantized, sentences
from tunewell.models.batch import Batch
from tunewell.models.blueprint import Blueprint
from tunewell.models.fast import check
from tunewell.models.loading import plain_attention
from tunewell.models.network import Network, Objective
from tunewell.progress import say, warn

MOST_SLOTS = 64
LARGE = 10**9  # weights, beyond which a second set of gradients or an fp32 copy is too dear


def assemble(
    blueprint: Blueprint,
    load: Callable[[torch.dtype], Any],
    choices: Choices,
    objective: Objective,
    examples: list[Example],
    *,
    training: bool,
    lora: Lora | None = None,
    lengths: np.ndarray | None = None,
    once: Callable[[Callable[[], Any]], Any] = operator.call,
) -> tuple[Network, Choices]:
    """Also returns the choices, less any that the model turns out not to support.

    `once` has one worker run the self-check for all. A sharded engine's network stays on the CPU.
    XLA needs the `lengths` of all the job's examples.
    """
    large, sharded = blueprint.size.weights > LARGE, choices.engine != "native"
    frozen = not training or lora is not None

    def network_of(model: Any, device: str) -> Network:
        typed = "token_type_ids" in blueprint.tokenizer.model_input_names
        head = sentences.Head(blueprint.sentences) if blueprint.task == "embed" else None
        network = Network(model, blueprint.task, choices.back_ends, typed, head).to(device)
        network.on_cpu = choices.device == "cpu"
        return network

    model = load(choices.dtype if large and frozen else torch.float32)
    network = network_of(
        model if training else model.requires_grad_(False), "cpu" if sharded else choices.device
    )
    network.rehearsal = objective, check.shortened(examples, blueprint.task)

    def examine() -> tuple[check.Verdict, str, str | None]:
        device = "cpu" if choices.device == "xla" else choices.device
        checked, batch, pooling = network, Batch(network.rehearsal[1], device), ""
        if large or sharded:
            checked = network_of(_twin(blueprint, network.core.config, lora), device)
        with blueprint.refusing("run on the data"):
            if choices.device == "xla":
                verdict, pooling = check.select_layout(checked, objective, batch)
                checked.unpatch()
            else:
                verdict = check.select(checked, objective, batch, gradients=training)
        return verdict, pooling, _low_precision_fault(checked, objective, batch, choices)

    verdict, pooling, why = once(examine)
    if large or sharded:
        gc.collect()  # the twin's patches refer to it
    if choices.device == "xla":
        assert lengths is not None
        blocks.install(network, packed=bool(verdict.paths))
        network.layout = _layout(blueprint, lengths, bool(verdict.paths), pooling)
    else:
        fast.use(network, verdict.paths)
    say(str(verdict))
    if why:
        warn(f"This model can't compute in {choices.precision} ({why}), so it runs in fp32.")
        choices = replace(choices, precision="fp32")
    if choices.recompute and not network.can_recompute:
        warn("This model can't recompute activations, so it keeps them.")
        choices = replace(choices, recompute=False)

    if blueprint.task == "dpo":  # dropout would set the model apart from its reference
        for module in network.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0

    # Frozen matrices are stored in the compute precision, or autocast would convert them each pass
    quantized.compute_in(network, choices.dtype)
    for weight in (each for each in network.parameters() if each.is_floating_point()):
        low = weight.ndim > 1 and not weight.requires_grad
        # ZeRO wants one precision throughout.
        hollow.cast(
            weight, choices.dtype if low and choices.engine != "deepspeed" else torch.float32
        )
    if training and choices.recompute and choices.device != "xla":
        network.recompute_activations()
    return network.train(training), choices


def _layout(blueprint: Blueprint, lengths: np.ndarray, packed: bool, pooling: str) -> blocks.Layout:
    """The engine sets the rows."""
    longest = int(lengths.max())
    length = block_length(longest)
    # A model's own tables for its positions may be no longer than its limit.
    length = max(longest, min(length, blueprint.length_limit or length))
    slots = min(MOST_SLOTS, math.ceil(2 * length / np.median(lengths))) if packed else 1
    return blocks.Layout(1, length, slots, pooling)


def _low_precision_fault(
    network: Network, objective: Objective, batch: Batch, choices: Choices
) -> str | None:
    """DeBERTa v1, for one, masks its scores with fp32's lowest number."""
    if choices.precision == "fp32":
        return None
    try:
        with torch.no_grad(), torch.autocast(batch.device, choices.dtype):
            finite = bool(network(objective, batch).isfinite())
        # Whoever asks for fp16 is told by the first step that it overflows.
        asked = choices.precision == "fp16" and choices.reasons["precision"] == "compute.precision"
        return None if finite or asked else "its loss is not finite"
    except RuntimeError as error:
        return first_line(error)


def _twin(blueprint: Blueprint, config: Any, lora: Lora | None) -> Any:
    """The same architecture with random weights, and just enough layers for one of each kind."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None) or []
    depth = max([2, *(kinds.index(kind) + 1 for kind in kinds)])
    text.num_hidden_layers = min(depth, text.num_hidden_layers)
    if kinds:
        text.layer_types = kinds[:depth]
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        twin = blueprint.auto_class.from_config(
            config,
            dtype=torch.float32,
            attn_implementation=plain_attention(config),
            trust_remote_code=blueprint.trust_remote_code,
        )
    return adapters.add(twin, blueprint, lora, set(), 0) if lora else twin
