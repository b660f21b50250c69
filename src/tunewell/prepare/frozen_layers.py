"""Refuses a value of `train.freeze` that the job's model, task or adapter can't honour."""

from tunewell.errors import Refused, listed, plural
from tunewell.job.schema import Job
from tunewell.models import adapters, freezing, parts
from tunewell.models.spec import ModelSpec


def require_possible(job: Job, spec: ModelSpec) -> None:
    """Refuse a `train.freeze` beyond the model's layers, or one that leaves nothing to learn."""
    freeze = job.train.freeze
    frozen = freezing.marked(spec.meta_model)
    if freeze is None or frozen is None:
        return
    name = spec.source.name
    layers = frozen.all_layers
    has_head = bool(spec.head.own_weights(spec.meta_model)) and not spec.head.is_generative
    fewer = f"Give a number below {layers}" if layers else "Remove the key"

    if freeze == freezing.ALL and not has_head:
        raise Refused(
            f"train.freeze=all trains only the head, and {spec.head.title} has no head of its "
            f"own. {fewer}."
        )
    if isinstance(freeze, int) and freeze > layers:
        or_all = ", or all to train only the head" if has_head else ""
        raise Refused(
            f"train.freeze is {freeze}, but {name} has {plural(layers, 'layer')}. {fewer}{or_all}."
        )
    if job.lora and not _adapts_something(job, spec):
        raise Refused(
            f"train.freeze={freeze} freezes every layer that lora would adapt. "
            f"{fewer}, or set lora=null."
        )
    if not has_head and frozen.layers == layers and not parts.trains_vision(spec.meta_model):
        raise Refused(
            f"train.freeze={freeze} freezes every layer of {name}, and {spec.head.title} has no "
            f"head of its own to train. {fewer}."
        )
    if spec.added_ids and not job.lora:
        tokens = listed(spec.tokenizer.convert_ids_to_tokens(spec.added_ids), 5)
        raise Refused(
            f"train.freeze keeps the embeddings as they are, so the new tokens {tokens} could not "
            "be learned. Remove the key, or add lora={}, which trains just those tokens' rows."
        )


def _adapts_something(job: Job, spec: ModelSpec) -> bool:
    """Return whether the job's adapter has a layer outside the frozen part of the model."""
    assert job.lora
    adapted = adapters.adapted(job.lora, spec.meta_model)
    return job.train.freeze != freezing.ALL and bool(adapted.modules or adapted.experts)
