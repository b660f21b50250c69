"""A worker's peak memory, calculated from the model's shapes alone.

For a GPU, benchmarks/roofline.py compares it with counted peaks. For a CPU it leaves out what the
`gated` and `fused-attention` fast paths save, which only some runs have.
"""

import math
from dataclasses import dataclass, replace

GIB = 2**30
LIBRARIES = {"cpu": 0.55 * GIB, "mps": 0.55 * GIB, "cuda": GIB, "xla": 0.1 * GIB}
LARGE = 10**9  # weights, beyond which the self-check runs on a small twin of the model
KEPT_PER_WIDTH = 1.1  # values kept for the backward pass, for each that enters or leaves a matrix
HEAP_GAPS = 1.4  # from keeping freed memory, which a CPU does unless it recomputes
OPTIMIZER_BYTES = {"adamw": 8, "adafactor": 0, "sgd": 0}
QUANTIZED_BYTES = 0.52
LOGIT_BYTES = 12  # the logits, a copy in fp32, and their gradient


@dataclass(frozen=True)
class Size:
    weights: int
    layer_weights: int  # without the embedding tables and the head
    hidden: int
    layers: int
    widths: int  # the rows and columns of all the layers' matrices
    heads: int = 1
    vocabulary: int = 0
    holds_scores: bool = False  # no fused kernel serves its attention
    drops_scores: bool = False  # its attention has dropout
    # If every layer is of Llama's kind: the inner widths of its MLPs, and the inputs of its norms.
    gated_widths: int = 0
    norm_widths: int = 0

    @property
    def table_weights(self) -> int:
        return self.weights - self.layer_weights


@dataclass(frozen=True)
class Workload:
    """What a job asks of the model."""

    size: Size
    longest: int  # example, which goes through in one piece
    trained: int  # weights
    optimizer: str = "adamw"
    quantized: bool = False
    writes: bool = False  # it makes logits over the vocabulary
    zero_stage: int = 3
    offload: bool = False
    step_tokens: int = 0
    step_examples: int = 0  # the most that a step has to divide among workers; 0 if unknown
    whole_logits: bool = False  # the chunked loss can't serve its output layer
    lora_dropout: bool = False

    @property
    def every_weight(self) -> bool:
        return self.trained >= self.size.weights


@dataclass(frozen=True)
class MemoryEstimate:
    workload: Workload
    device: str
    precision: str
    engine: str
    shares: int  # among which a sharded engine divides the model
    replicas: int = 1  # of those shares

    @property
    def width(self) -> int:
        return 4 if self.precision == "fp32" else 2

    def peak(self, tokens: int, recompute: bool) -> float:
        workload = self.workload
        tokens = max(workload.longest, min(tokens, workload.step_tokens or tokens))
        passing = tokens * self.per_token(recompute) + self._logit_chunk()
        if self.device == "cpu" and not recompute:
            passing *= HEAP_GAPS
        if self.device == "cuda" and self.engine == "fsdp2":
            return self._fsdp2_peak(tokens, passing)
        return max(self.model() + passing, self._self_check())

    def model(self) -> float:
        """The libraries, the weights, their gradients and the optimizer's state."""
        workload, size = self.workload, self.workload.size
        weights, state = (
            self._weights(),
            workload.trained * (4 + OPTIMIZER_BYTES[workload.optimizer]),
        )
        # A table's gradient is made, and then added.
        passing = 4 * size.table_weights if workload.every_weight else 0
        if self.engine == "native":
            if self.device == "cpu":  # which adds it by rows
                passing = 0
            if self.width == 2:
                passing += 2 * workload.trained  # autocast's copies
            if workload.quantized:  # a layer's matrices are unpacked in turn
                passing += self.width * size.layer_weights // size.layers
            return LIBRARIES[self.device] + weights + state + passing

        shares_of_weights, gathered = self.shares, size.table_weights + 2 * self._layer_weights()
        gathered *= 2 * self.width if workload.every_weight else self.width
        if self.engine == "deepspeed":  # all weights in the compute precision, beside fp32 masters
            weights, state = self.width * size.weights, state + 4 * workload.trained
            if workload.zero_stage == 2:
                shares_of_weights, gathered = 1, 0
            if workload.offload and self.device != "cpu":
                weights, state = weights if workload.zero_stage == 2 else 0, 0
        own = weights / shares_of_weights + state / self.shares
        return LIBRARIES[self.device] + own + gathered + passing

    def per_token(self, recompute: bool) -> float:
        workload, size = self.workload, self.workload.size
        if not workload.trained:  # one layer at a time
            return 8 * size.widths / size.layers + 1
        if self.device == "cuda" and size.gated_widths:
            stream = self.width if self._stream_is_low() else 4
            every = self._kept_by_llamas_layers(stream)
        else:
            # Autocast leaves norms and the residual stream in fp32.
            stream, every = 4, (4 if self.width == 4 else 2.5) * KEPT_PER_WIDTH * size.widths
        every += self._kept_scores()
        if workload.lora_dropout:  # each adapter keeps an input of its own, and a mask
            every += (self.width + 1) * size.widths / 2
        layer = every / size.layers
        if recompute:
            kept = stream * size.hidden * size.layers + 2 * layer
        else:
            kept = every + (layer if self.device == "cuda" else 0)  # and one layer's gradients
        if workload.writes and (workload.whole_logits or self.device == "xla"):
            kept += LOGIT_BYTES * size.vocabulary
        return kept

    def _weights(self) -> float:
        workload, size = self.workload, self.workload.size
        frozen = 0 if workload.every_weight else size.weights
        packed = size.layer_weights if workload.quantized else 0
        return 4 * workload.trained + QUANTIZED_BYTES * packed + self.width * (frozen - packed)

    def _layer_weights(self) -> float:
        return self.workload.size.layer_weights / self.workload.size.layers

    def _stream_is_low(self) -> bool:
        """The residual stream has the precision of the embedding table as the model sees it."""
        return self.engine != "native" or not self.workload.every_weight

    def _kept_by_llamas_layers(self, stream: int) -> float:
        size = self.workload.size
        # Of what enters and leaves the matrices, the MLP's product is made again. Of the hidden
        # size, two results go straight into the stream, and three inputs are another matrix's too.
        values = size.widths - size.gated_widths - 5 * size.hidden * size.layers
        if self.precision != "bf16":  # without flash, keys and values are repeated for each head
            values += 2 * size.hidden * size.layers
        return self.width * values + stream * size.norm_widths

    def _kept_scores(self) -> float:
        size, length = self.workload.size, self.workload.longest
        if size.holds_scores or self.device == "xla":
            copies = 2.0 + size.drops_scores
            if self.device == "cuda":  # where autocast keeps a softmax in fp32 too
                copies += 1.5
        elif self.device == "cpu":  # tiles keep one copy, of examples up to 512 tokens
            copies = min(1.0, 512 / max(1, length))
        else:
            return 0
        return (4 if self.width == 4 else 2.5) * copies * size.heads * length * size.layers

    def _logit_chunk(self) -> float:
        if not self.workload.writes or self.device == "xla":
            return 0
        logits = 2**27 if self.device == "cuda" else 2**24
        return LOGIT_BYTES * max(logits, 128 * self.workload.size.vocabulary)

    def _fsdp2_peak(self, tokens: int, activations: float) -> float:
        """It comes where the backward pass begins, with all activations, or where it ends."""
        workload, tables = self.workload, self.workload.size.table_weights
        held = (
            self._weights() + workload.trained * OPTIMIZER_BYTES[workload.optimizer]
        ) / self.shares
        grads = 4 * workload.trained / self.shares
        # The tables, a layer, and the next one arriving.
        held += LIBRARIES["cuda"] + self.width * (tables + 2 * self._layer_weights())
        examples = math.ceil(workload.step_examples / (self.shares * self.replicas))
        is_one_micro_batch = 0 < examples * workload.longest <= tokens
        begin, end = activations + (0 if is_one_micro_batch else grads), grads
        if workload.every_weight:
            sent = 2 if self.precision == "bf16" and self.replicas == 1 else 4
            begin += self.width * tables / 2 + (self.width + sent) * self._layer_weights()
            end += (self.width + sent) * (tables + self._layer_weights())
        return held + max(begin, end)

    def _self_check(self) -> float:
        """On a GPU, a model that needs no twin lies there in fp32, with two sets of gradients."""
        if self.device != "cuda" or self.engine != "native" or self.workload.size.weights > LARGE:
            return 0
        in_fp32 = replace(self, precision="fp32")._weights()
        return LIBRARIES["cuda"] + in_fp32 + 8 * self.workload.trained
