"""The module that engines wrap and tasks call: a model, with or without fast paths."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunewell.data.examples import Example
from tunewell.hardware.cpu.matmul import Backends
from tunewell.models import dropout, freezing, parts, router
from tunewell.models.adapters import core_of
from tunewell.models.batch import Batch, to_device
from tunewell.models.context import ForwardContext
from tunewell.models.spec import ModelSpec, first_position

SENTENCE_HEAD = "sentence_head"  # the prefix of its weights in checkpoints
Result = TypeVar("Result")
Objective = Callable[["Network", Batch], Tensor]
# A function that takes the logits of a slice of a batch's supervised tokens, and that slice.
# It returns one result for each token.
TokenScore = Callable[[Tensor, slice], Tensor]


@dataclass(frozen=True)
class ProbeBatch:
    """A few short examples and a loss that reaches every weight, for checks at start-up."""

    objective: Objective
    examples: list[Example]


class Network(nn.Module):
    """A model with its head and its fast paths. Engines wrap it, and a task's loss calls it.

    A fast path is a patch that computes the same result with less time or memory.

    A task calls the method that suits its head: `class_logits` for a classifier, `embeddings` for
    an embedding model, `token_loss`, `segment_losses` or `token_scores` for a language model, and
    `logits` for any other. In shapes, a segment is one sequence of the batch.
    """

    def __init__(self, model: Any, spec: ModelSpec, backends: Backends) -> None:
        super().__init__()
        self.model = model
        self.backends = backends
        self.head = spec.head
        self.media = spec.media if spec.is_shown_media or spec.head.media else None
        self.hidden_size = spec.size.hidden
        self._trains_tower = bool(spec.media and spec.media.trains_tower)
        self.sentence_head = spec.head.build_pooling(spec)
        self.device = "cpu"  # where it will compute, which is not always where it lies now
        self.recomputes = False
        self.lockstep = False  # whether all workers must call the model equally often
        self.probe_batch: ProbeBatch
        self.layout: Any  # the `BlockShape`, under XLA
        self.context = ForwardContext()
        self.fast_paths: list[str] = []
        self.chunked_loss: Callable[..., Tensor] | None = None
        self._accepts = set(inspect.signature(self.core.forward).parameters)
        self.reads_token_types = (
            spec.head.token_field == "token_type_ids"
            and spec.tokenizer is not None
            and "token_type_ids" in spec.tokenizer.model_input_names
            and "token_type_ids" in self._accepts
        )
        self.router_coefficient = router.coefficient(self.core)
        self._router_logits: list[Tensor] = []  # of the latest forward pass
        self._decoder_name = parts.decoder_name(self.core) if spec.head.is_generative else ""
        # The modules that fast paths may replace. The self-check shows a language model no images.
        self.checked_modules = (
            parts.outside_towers(self.core) if self.media else list(self.core.modules())
        )
        self._undo: list[Callable[[], None]] = []
        for name, module in self.core.named_modules():
            if type(module) is nn.Dropout:
                module.forward = dropout.keyed(module, name, self.context)  # type: ignore[method-assign,assignment]

    @property
    def core(self) -> Any:
        """The transformers model without its PEFT wrapper. Any LoRA layers are still inside it."""
        return core_of(self.model)

    @property
    def decoder(self) -> Any:
        """The body of a language model, which is the model without its output layer."""
        return self.core.get_submodule(self._decoder_name)

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def packed(self) -> bool:
        """Whether a micro-batch's tokens lie end to end in one row, without padding."""
        return "packing" in self.fast_paths

    @property
    def pad_id(self) -> int:
        return max(0, getattr(self.core.config.get_text_config(), "pad_token_id", None) or 0)

    @property
    def can_recompute(self) -> bool:
        """Whether the model supports gradient checkpointing."""
        return bool(self.core.supports_gradient_checkpointing)

    def trained(self) -> dict[str, nn.Parameter]:
        """Return the trainable weights, by the names that checkpoints give them."""
        named = list(self.model.named_parameters())
        if self.sentence_head:
            named += self.sentence_head.named_parameters(SENTENCE_HEAD)
        return {name: weight for name, weight in named if weight.requires_grad}

    def train(self, mode: bool = True) -> "Network":
        """Switch to training or evaluation mode, but always leave batch norms in evaluation mode.

        Their statistics would otherwise depend on how a step is divided into micro-batches.
        """
        super().train(mode)
        for module in self.modules() if self.media else ():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def patch(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of any object, and remember how `unpatch` can put it back."""
        if name in vars(owner) or isinstance(getattr(type(owner), name, None), property):
            old = getattr(owner, name)
            self._undo.append(lambda: setattr(owner, name, old))
        else:
            self._undo.append(lambda: delattr(owner, name))
        setattr(owner, name, value)

    def patch_body(
        self, inputs: Callable[[], dict[str, Any]], reshaped: Callable[[Tensor], Tensor]
    ) -> None:
        """Replace the inputs and reshape the output of the model's backbone, until `unpatch`.

        The backbone is called with `inputs()`, whatever the head passes to it. Its hidden states go
        through `reshaped` before the pooler and the head read them.
        """
        body = self.core.base_model
        body_forward = body.forward

        def forward(*_: Any, **__: Any) -> Any:
            output = body_forward(**inputs())
            output.last_hidden_state = reshaped(output.last_hidden_state)
            return output

        self.patch(body, "forward", forward)
        if (pooler := getattr(body, "pooler", None)) is not None:
            pooler_forward = pooler.forward
            self.patch(pooler, "forward", lambda hidden: pooler_forward(reshaped(hidden)))

    def unpatch(self) -> None:
        """Undo every `patch`, which leaves the plain model without fast paths."""
        while self._undo:
            self._undo.pop()()
        self.fast_paths = []

    def recompute_activations(self) -> None:
        """Turn on gradient checkpointing, with the same dropout masks in both passes."""
        self.recomputes = True
        self.core.activation_checkpointing_enable(
            {"use_reentrant": False, "context_fn": self.context.recomputation}
        )
        if freezing.marked(self.core):
            # transformers has made the embeddings' output need a gradient, which would take the
            # backward pass through the frozen layers. Only reentrant checkpointing needs that.
            self.core.disable_input_require_grads()

    def forward(self, work: Callable[["Network", Batch], Result], batch: Batch) -> Result:
        """Call `work(self, batch)` as one forward pass.

        Every use of the weights must happen inside this call, since only here does a sharding
        wrapper gather them.
        """
        self.context.begin(batch)
        try:
            return work(self, batch)
        finally:
            self._router_logits = []

    def packed_inputs(self, batch: Batch) -> dict[str, Any]:
        """Build the model's arguments for one row that holds all the tokens, [1, tokens]."""
        positions = batch.positions + first_position(self.core)
        inputs = {"input_ids": batch.tokens[None], "position_ids": positions[None]}
        if self.reads_token_types:
            inputs["token_type_ids"] = batch.field("token_type_ids")[None]
        return inputs | self.without_kv_cache

    def padded_inputs(self, batch: Batch) -> dict[str, Any]:
        """Build the model's arguments with one padded row for each segment, [segments, longest]."""
        inputs = {
            "input_ids": batch.padded(batch.tokens, self.pad_id),
            "attention_mask": batch.attention_mask.long(),
        }
        if self.reads_token_types:
            inputs["token_type_ids"] = batch.padded(batch.field("token_type_ids"))
        return inputs | self.without_kv_cache

    def media_inputs(self, batch: Batch) -> dict[str, Tensor]:
        """Process the batch's media files into the model's arguments, on the batch's device."""
        assert self.media is not None
        inputs = self.media.inputs(batch.examples, batch.key)
        return {name: to_device(values, batch.device) for name, values in inputs.items()}

    def with_media(self, examples: list[Example]) -> list[Example]:
        """Return the examples, adding a dummy one with media if the media encoder must run.

        The encoder, such as a vision tower, must run even for a batch without media when it is
        sharded, and when its weights need a gradient.
        """
        must_run = self.lockstep or (self._trains_tower and self.training)
        if self.media and must_run and not any(example.media for example in examples):
            return [*examples, self.media.stand_in]
        return examples

    def _multimodal_inputs(self, batch: Batch, positions: Tensor) -> tuple[dict[str, Any], Tensor]:
        """Build padded inputs with media, and map token `positions` to the flattened output."""
        assert self.media is not None
        batch = Batch(self.with_media(batch.examples), batch.device, batch.key)
        inputs = self.padded_inputs(batch)
        inputs |= self.media_inputs(batch) | self.media.token_types(inputs["input_ids"])
        return inputs, batch.places[positions]

    def inputs_and_places(self, batch: Batch, positions: Tensor) -> tuple[dict[str, Any], Tensor]:
        """Build the model's arguments, packed or padded, and find some tokens in its output.

        `positions` index `batch.tokens`. The places that are returned index the model's output once
        its first two axes are flattened.
        """
        if self.packed:
            return self.packed_inputs(batch), positions
        if self.media:
            return self._multimodal_inputs(batch, positions)
        return self.padded_inputs(batch), batch.places[positions]

    @property
    def without_kv_cache(self) -> dict[str, Any]:
        """The argument that turns off the KV cache, if the model has one."""
        return {"use_cache": False} if "use_cache" in self._accepts else {}

    def outputs(self, batch: Batch) -> Tensor:
        """Return one row of the head's outputs for each sequence, from which a task predicts."""
        return self.head.outputs(self, batch)

    def class_logits(self, batch: Batch) -> Tensor:
        """Return a classifier's logits, [segments, classes]."""
        return self.head.forward(self, batch)

    def embeddings(self, batch: Batch) -> Tensor:
        """Return an embedding model's vectors, [segments, width]."""
        return self.head.forward(self, batch)

    def logits(self, batch: Batch) -> Tensor:
        """Return the logits of any head, in the shape that its `forward` documents."""
        return self.head.forward(self, batch)

    def token_outputs(self, batch: Batch, read: Callable[[Any], Tensor]) -> Tensor:
        """Run the model, packed or padded, and return [tokens, ...] without any padding.

        `read` takes a tensor of shape [rows, length, ...] from the model's output.
        """
        if self.packed:
            return read(self.core(**self.packed_inputs(batch))).squeeze(0)
        return batch.unpadded(read(self.core(**self.padded_inputs(batch))))

    def token_loss(self, batch: Batch, label_smoothing: float = 0.0) -> Tensor:
        """Return the summed cross-entropy of the tokens that the `loss_mask` selects."""
        return self._token_losses(batch, label_smoothing, may_sum=True).sum()

    def segment_losses(self, batch: Batch) -> Tensor:
        """Return each sequence's cross-entropy, summed over its `loss_mask`, [segments]."""
        losses = self.token_losses(batch)
        segment_ids = batch.segment_ids[batch.supervised]
        return losses.new_zeros(len(batch.lengths)).index_add(0, segment_ids, losses)

    def token_losses(self, batch: Batch) -> Tensor:
        """Return the cross-entropy of each supervised token, [supervised tokens]."""
        return self._token_losses(batch, 0.0, may_sum=False)

    def token_scores(self, batch: Batch, score: TokenScore, summed: bool = False) -> Tensor:
        """Apply `score` to the supervised tokens' logits, and return [supervised tokens, ...].

        `score` may be called on one chunk of the tokens at a time. Gradients flow only if it gives
        one number for each token. With `summed` their sum is returned, which is cheaper if the
        output layer trains.
        """
        if self.chunked_loss:
            return self.chunked_loss(self._hidden_states(batch), summed=summed, score=score)
        scores = score(self.logits(batch), slice(None))
        return scores.sum() if summed else scores

    def _token_losses(self, batch: Batch, smoothing: float, may_sum: bool) -> Tensor:
        """Return each supervised token's cross-entropy. With `may_sum`, it may be their sum."""
        targets = batch.tokens[batch.supervised]
        if self.chunked_loss:
            return self.chunked_loss(self._hidden_states(batch), targets, may_sum, smoothing)
        logits = self.logits(batch)
        return F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)

    def _decoder_inputs(self, batch: Batch) -> tuple[dict[str, Any], Tensor]:
        """Return a decoder's arguments, and the indices of the outputs that predict targets.

        The indices are into the flattened output, at the token before each supervised token.
        """
        # A segment's first token is never supervised, so the one before is of the same segment.
        inputs, predictors = self.inputs_and_places(batch, batch.supervised - 1)
        if self.training and self.router_coefficient:
            inputs["output_router_logits"] = True
        return inputs, predictors

    def _hidden_states(self, batch: Batch) -> Tensor:
        """Return the states that the output layer reads, [supervised tokens, width]."""
        if self.core.config.is_encoder_decoder:
            return self._t5_hidden_states(batch)
        inputs, predictors = self._decoder_inputs(batch)
        hidden = self._keep_router_logits(self.decoder(**inputs), batch)[0].flatten(0, 1)
        return hidden.index_select(0, predictors)

    def next_token_logits(self, batch: Batch) -> Tensor:
        """Compute a language model's logits all at once, [supervised tokens, vocabulary]."""
        if self.core.config.is_encoder_decoder and self.packed:
            return self.core.get_output_embeddings()(self._t5_hidden_states(batch))
        if self.core.config.is_encoder_decoder:
            source, target = batch.sides
            labels = target.padded(target.tokens, -100)
            return target.unpadded(self.core(**self.padded_inputs(source), labels=labels).logits)
        inputs, predictors = self._decoder_inputs(batch)
        if "logits_to_keep" in self._accepts:
            # Ask only for the columns in which some row has a target, and renumber the places.
            length = inputs["input_ids"].shape[1]
            inputs["logits_to_keep"], columns = (predictors % length).unique(return_inverse=True)
            predictors = predictors // length * len(inputs["logits_to_keep"]) + columns
        output = self._keep_router_logits(self.core(**inputs), batch)
        return output.logits.flatten(0, 1).index_select(0, predictors)

    def _t5_hidden_states(self, batch: Batch) -> Tensor:
        """Run a packed T5, and return its decoder's hidden states, [target tokens, width].

        T5 is the only encoder-decoder that is packed. Its two stacks each get a batch of their own.
        """
        core = self.core
        source, target = batch.sides
        self.context.begin(source)
        encoded = core.encoder(input_ids=source.tokens[None])[0]
        self.context.begin(target)
        shifted = target.tokens.roll(1).index_fill(
            0, target.starts, core.config.decoder_start_token_id
        )
        output = core.decoder(
            input_ids=shifted[None], encoder_hidden_states=encoded, use_cache=False
        )
        is_scaled = getattr(core.config, "scale_decoder_outputs", False)
        return output[0].squeeze(0) * (core.config.d_model**-0.5 if is_scaled else 1.0)

    def _keep_router_logits(self, output: Any, batch: Batch) -> Any:
        """Keep the router logits of a model's output for `router_losses`, and return the output."""
        layers = [
            x.flatten(0, -2) for x in getattr(output, "router_logits", None) or () if x is not None
        ]
        self._router_logits = layers if self.packed else [x[batch.places] for x in layers]
        return output

    def router_losses(self, batch: Batch) -> Tensor | None:
        """Return a mixture of experts' weighted load-balancing loss for each segment, [segments].

        Call it after the language model's own loss, whose forward pass it reuses. It returns None
        outside training, and for a model that has no such loss.
        """
        if not self._router_logits:
            return None
        top_k = self.core.config.get_text_config().num_experts_per_tok
        losses = router.balance_losses(
            self._router_logits, top_k, batch.segment_ids, len(batch.lengths)
        )
        return self.router_coefficient * losses


def compute_dtype(x: Tensor) -> torch.dtype:
    """Return the precision in which a matrix product on `x` runs, given any autocast."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
