"""What a head may use of the `ModelSpec` and the `Network`, which both import the heads."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.context import ForwardContext
    from tunewell.models.loading.source import ModelSource
    from tunewell.models.sentences import SentenceHead, SentenceModules


class SpecView(Protocol):
    """The members of `ModelSpec` that a head reads. That class documents them."""

    source: ModelSource
    config: Any
    tokenizer: Any

    @property
    def is_decoder(self) -> bool: ...

    @property
    def sentences(self) -> SentenceModules: ...


class NetworkView(Protocol):
    """The members of `Network` with which a head runs the model. That class documents them."""

    context: ForwardContext
    fast_paths: list[str]
    sentence_head: SentenceHead | None

    @property
    def core(self) -> Any: ...

    def packed_inputs(self, batch: Batch) -> dict[str, Any]: ...

    def padded_inputs(self, batch: Batch) -> dict[str, Any]: ...

    def media_inputs(self, batch: Batch) -> dict[str, Tensor]: ...

    def inputs_and_places(
        self, batch: Batch, positions: Tensor
    ) -> tuple[dict[str, Any], Tensor]: ...

    def token_outputs(self, batch: Batch, read: Callable[[Any], Tensor]) -> Tensor: ...

    def class_logits(self, batch: Batch) -> Tensor: ...

    def next_token_logits(self, batch: Batch) -> Tensor: ...

    def token_loss(self, batch: Batch, label_smoothing: float = 0.0) -> Tensor: ...

    def segment_losses(self, batch: Batch) -> Tensor: ...

    def patch_body(
        self, inputs: Callable[[], dict[str, Any]], reshaped: Callable[[Tensor], Tensor]
    ) -> None: ...


# Computes the number on which the self-check compares the fast paths with the plain model.
Probe = Callable[[NetworkView, "Batch"], "Tensor"]
