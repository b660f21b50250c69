"""From a blueprint to a checked network on its device, in its precision."""

import copy
import gc
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tunewell.data.examples import Example
from tunewell.errors import first_line
from tunewell.hardware.choices import Choices
from tunewell.job.schema import Lora
from tunewell.models import adapters, fast, hollow, sentences
from tunewell.models.batch import Batch
from tunewell.models.blueprint import Blueprint
from tunewell.models.fast import check
from tunewell.models.loading import plain_attention
from tunewell.models.network import Network, Objective
from tunewell.progress import say, warn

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
    once: Callable[[Callable[[], Any]], Any] = operator.call,
) -> tuple[Network, Choices]:
    """Also returns the choices, less any that the model turns out not to support.

    `once` has one worker run the self-check for all. A sharded engine's network stays on the CPU.
    """
    large, sharded = blueprint.size.weights > LARGE, choices.engine != "native"
    frozen = not training or lora is not None

    def network_of(model: Any, device: str) -> Network:
        typed = "token_type_ids" in blueprint.tokenizer.model_input_names
        head = sentences.Head(blueprint.sentences) if blueprint.task == "embed" else None
        return Network(model, blueprint.task, choices.back_ends, typed, head).to(device)

    model = load(choices.dtype if large and frozen else torch.float32)
    network = network_of(
        model if training else model.requires_grad_(False), "cpu" if sharded else choices.device
    )
    network.rehearsal = objective, check.shortened(examples, blueprint.task)

    def examine() -> tuple[check.Verdict, str | None]:
        checked, batch = network, Batch(network.rehearsal[1], choices.device)
        if large or sharded:
            checked = network_of(_twin(blueprint, network.core.config, lora), choices.device)
        with blueprint.refusing("run on the data"):
            verdict = check.select(checked, objective, batch, gradients=training)
        return verdict, _bf16_fault(
            checked, objective, batch
        ) if choices.precision == "bf16" else None

    verdict, why = once(examine)
    if large or sharded:
        gc.collect()  # the twin's patches refer to it
    fast.use(network, verdict.paths)
    say(str(verdict))
    if why:
        warn(f"This model can't compute in bf16 ({why}), so it runs in fp32.")
        choices = replace(choices, precision="fp32")
    if choices.recompute and not network.core.supports_gradient_checkpointing:
        warn("This model can't recompute activations, so it keeps them.")
        choices = replace(choices, recompute=False)

    if blueprint.task == "dpo":  # dropout would set the model apart from its reference
        for module in network.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0

    # Frozen matrices are stored in the compute precision, or autocast would convert them each pass
    for weight in network.parameters():
        low = weight.ndim > 1 and not weight.requires_grad
        # ZeRO wants one precision throughout.
        hollow.cast(
            weight, choices.dtype if low and choices.engine != "deepspeed" else torch.float32
        )
    if training and choices.recompute:
        network.recompute_activations()
    return network.train(training), choices


def _bf16_fault(network: Network, objective: Objective, batch: Batch) -> str | None:
    """DeBERTa v1, for one, masks bf16 scores with fp32's lowest number."""
    try:
        with torch.no_grad(), torch.autocast(batch.device, torch.bfloat16):
            return None if network(objective, batch).isfinite() else "its loss is not finite"
    except RuntimeError as error:
        return first_line(error)


def _twin(blueprint: Blueprint, config: Any, lora: Lora | None) -> Any:
    """The same architecture with random weights, and just enough layers for one of each kind."""
    config = copy.deepcopy(config)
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
