"""The module that engines wrap and tasks call: a model, with or without fast paths."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunewell.data.examples import Example
from tunewell.hardware.matmul import Backends
from tunewell.models import dropout
from tunewell.models.adapters import core_of
from tunewell.models.batch import Batch
from tunewell.models.context import ForwardContext
from tunewell.models.spec import first_position

HEAD = "sentence_head"
Result = TypeVar("Result")
Objective = Callable[["Network", Batch], Tensor]


class Network(nn.Module):
    def __init__(
        self,
        model: Any,
        task: str,
        backends: Backends,
        typed: bool = False,
        head: nn.Module | None = None,
    ) -> None:
        """`typed`: the tokenizer gives token types, which the examples' marks then hold."""
        super().__init__()
        self.model, self.head, self.task, self.backends = model, head, task, backends
        self.device = "cpu"  # where it will compute, which is not always where it lies now
        self.recomputes = False
        self.in_step = False  # whether all workers must call the model equally often
        self.rehearsal: tuple[Objective, list[Example]]  # a small pass that reaches every weight
        self.layout: Any  # under XLA, that of its blocks
        self.context = ForwardContext()
        self.fast_paths: list[str] = []
        self.chunked_loss: Callable[[Tensor, Tensor, bool], Tensor] | None = None
        self._accepts = set(inspect.signature(self.core.forward).parameters)
        self.typed = typed and task == "classify" and "token_type_ids" in self._accepts
        self._undo: list[Callable[[], None]] = []
        for name, module in self.core.named_modules():
            if type(module) is nn.Dropout:
                module.forward = dropout.keyed(module, name, self.context)  # type: ignore[method-assign,assignment]

    @property
    def core(self) -> Any:
        return core_of(self.model)

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def packed(self) -> bool:
        return "packing" in self.fast_paths

    @property
    def pad_id(self) -> int:
        return max(0, getattr(self.core.config.get_text_config(), "pad_token_id", None) or 0)

    @property
    def can_recompute(self) -> bool:
        return bool(self.core.supports_gradient_checkpointing)

    def trained(self) -> dict[str, nn.Parameter]:
        """The weights that learn, by the names that checkpoints give them."""
        named = [
            *self.model.named_parameters(),
            *(self.head.named_parameters(HEAD) if self.head else ()),
        ]
        return {name: weight for name, weight in named if weight.requires_grad}

    def patch(self, owner: Any, name: str, value: Any) -> None:
        """Sets an attribute until `unpatch`."""
        if name in vars(owner) or isinstance(getattr(type(owner), name, None), property):
            old = getattr(owner, name)
            self._undo.append(lambda: setattr(owner, name, old))
        else:
            self._undo.append(lambda: delattr(owner, name))
        setattr(owner, name, value)

    def unpatch(self) -> None:
        while self._undo:
            self._undo.pop()()
        self.fast_paths = []

    def recompute_activations(self) -> None:
        self.recomputes = True
        self.core.activation_checkpointing_enable(
            {"use_reentrant": False, "context_fn": self.context.recomputation}
        )

    def forward(self, work: Callable[["Network", Batch], Result], batch: Batch) -> Result:
        """All use of the weights happens inside this call, where a sharding wrapper has them."""
        self.context.begin(batch)
        return work(self, batch)

    def packed_inputs(self, batch: Batch) -> dict[str, Any]:
        positions = batch.positions + first_position(self.core)
        inputs = {"input_ids": batch.tokens[None], "position_ids": positions[None]}
        return inputs | self.extras(batch.marks[None])

    def padded_inputs(self, batch: Batch) -> dict[str, Any]:
        inputs = {
            "input_ids": batch.padded(batch.tokens, self.pad_id),
            "attention_mask": batch.attention_mask.long(),
        }
        return inputs | self.extras(batch.padded(batch.marks))

    def extras(self, marks: Tensor) -> dict[str, Any]:
        extras: dict[str, Any] = {"token_type_ids": marks} if self.typed else {}
        return extras | ({"use_cache": False} if "use_cache" in self._accepts else {})

    def class_logits(self, batch: Batch) -> Tensor:
        """[examples, classes], by the model's own pooling and head."""
        return self.core(**self.padded_inputs(batch)).logits.float()

    def embeddings(self, batch: Batch) -> Tensor:
        """[segments, width]."""
        assert self.head is not None
        if self.packed:
            hidden = self.core(**self.packed_inputs(batch))[0].squeeze(0)
        else:
            hidden = batch.unpadded(self.core(**self.padded_inputs(batch))[0])
        vectors: Tensor = self.head(hidden, batch)
        return vectors

    def token_loss(self, batch: Batch) -> Tensor:
        """The summed loss of the supervised tokens. A segment's first token is never one."""
        return self._token_losses(batch, summed=True).sum()

    def segment_losses(self, batch: Batch) -> Tensor:
        """[segments]: each one's part of `token_loss`."""
        losses, owners = (
            self._token_losses(batch, summed=False),
            batch.segment_ids[batch.supervised],
        )
        return losses.new_zeros(len(batch.lengths)).index_add(0, owners, losses)

    def _token_losses(self, batch: Batch, summed: bool) -> Tensor:
        if self.core.config.is_encoder_decoder:
            return self._decoder_losses(batch)
        targets, predicts = batch.tokens[batch.supervised], batch.supervised - 1
        if self.packed:
            inputs = self.packed_inputs(batch)
        else:
            inputs, predicts = self.padded_inputs(batch), batch.places[predicts]
        if self.chunked_loss:
            hidden = self.core.base_model(**inputs)[0].flatten(0, 1)
            return self.chunked_loss(hidden.index_select(0, predicts), targets, summed)
        if "logits_to_keep" in self._accepts:
            length = inputs["input_ids"].shape[1]
            inputs["logits_to_keep"], columns = (predicts % length).unique(return_inverse=True)
            predicts = predicts // length * len(inputs["logits_to_keep"]) + columns
        logits = self.core(**inputs).logits.flatten(0, 1).index_select(0, predicts)
        return F.cross_entropy(logits.float(), targets, reduction="none")

    def _decoder_losses(self, batch: Batch) -> Tensor:
        """An encoder-decoder reads the unsupervised tokens and writes the supervised ones."""
        source, target = (
            Batch(
                [
                    Example(e.id, e.tokens[e.marks == mark], e.marks[e.marks == mark])
                    for e in batch.segments
                ],
                batch.device,
            )
            for mark in (0, 1)
        )
        labels = target.padded(target.tokens, -100)
        logits = target.unpadded(self.core(**self.padded_inputs(source), labels=labels).logits)
        return F.cross_entropy(logits.float(), target.tokens, reduction="none")


def compute_dtype(x: Tensor) -> torch.dtype:
    """The precision in which a matrix product on `x` runs."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
