"""A worker's peak memory, calculated from the model's shapes alone.

For a GPU, benchmarks/roofline.py compares it with counted peaks. For a CPU it leaves out what the
`gated` and `fused-attention` fast paths save, which only some runs have.
"""

import math
from dataclasses import dataclass, replace

GIB = 2**30
LIBRARIES = {"cpu": 0.55 * GIB, "mps": 0.55 * GIB, "cuda": GIB, "xla": 0.1 * GIB}
# A model with more weights than this has its fast paths checked on a small proxy model.
LARGE = 10**9
# The backward pass needs this many values for each one that enters or leaves a matrix.
KEPT_PER_WIDTH = 1.1
# Keeping freed memory, as a CPU does without gradient checkpointing, costs this factor.
HEAP_GAPS = 1.4
OPTIMIZER_BYTES = {"adamw": 8, "adafactor": 0, "sgd": 0}
QUANTIZED_BYTES = 0.52
LOGIT_BYTES = 12  # the logits, a copy in fp32, and their gradient


@dataclass(frozen=True)
class Size:
    """The shapes of a model that its memory depends on."""

    weights: int
    layer_weights: int  # without the embedding tables and the head
    hidden: int
    layers: int
    widths: int  # the sum of the input and output widths of all the layers' matrices
    heads: int = 1
    vocabulary: int = 0
    holds_scores: bool = False  # whether attention stores its scores, for lack of a fused kernel
    drops_scores: bool = False  # whether attention has dropout
    # If every layer is of Llama's kind: the inner widths of its MLPs, and the inputs of its norms.
    gated_widths: int = 0
    norm_widths: int = 0
    # The layers' weights that QLoRA leaves whole: experts, and layers that a checkpoint skips.
    unquantized_weights: int = 0

    @property
    def table_weights(self) -> int:
        return self.weights - self.layer_weights


@dataclass(frozen=True)
class Workload:
    """The facts about a job and its model from which the memory estimate is made."""

    size: Size
    longest: int  # tokens of the longest example, which can't be split
    trained: int  # the number of trainable weights
    optimizer: str = "adamw"
    quantized: bool = False
    writes: bool = False  # whether the model outputs logits over the vocabulary
    zero_stage: int = 3
    offload: bool = False
    step_tokens: int = 0
    step_examples: int = 0  # the most that a step has to divide among workers; 0 if unknown
    # whether all logits are held at once, as the chunked loss can't apply
    whole_logits: bool = False
    lora_dropout: bool = False
    frozen: int = 0  # the weights that `train.freeze` takes out of full fine-tuning
    frozen_depth: float = 0.0  # the share of the layers that the backward pass doesn't reach

    @property
    def is_full_fine_tuning(self) -> bool:
        """Whether the model's own weights train, and not an adapter."""
        return self.trained + self.frozen >= self.size.weights


@dataclass(frozen=True)
class MemoryEstimate:
    """One worker's memory for a workload, in bytes.

    Example:
        MemoryEstimate(workload, "cuda", "bf16", "fsdp2", shards=8).peak(8192, recompute=False)
    """

    workload: Workload
    device: str
    precision: str
    engine: str
    shards: int  # the number of devices among which a sharded engine divides the model
    replicas: int = 1  # copies of those shards

    @property
    def value_bytes(self) -> int:
        """The bytes of one value in the compute precision."""
        return 4 if self.precision == "fp32" else 2

    def peak(self, tokens: int, recompute: bool) -> float:
        """Return a worker's peak bytes for micro-batches of `tokens` tokens.

        `recompute` says whether gradient checkpointing is on.
        """
        if self.workload.step_tokens:
            tokens = min(tokens, self.workload.step_tokens)
        tokens = max(tokens, self.workload.longest)
        activations = tokens * self.per_token(recompute) + self._logit_chunk()
        if self.device == "cpu" and not recompute:
            activations *= HEAP_GAPS
        if self.device == "cuda" and self.engine == "fsdp2":
            return self._fsdp2_peak(tokens, activations)
        return max(self.model() + activations, self._self_check())

    def model(self) -> float:
        """Return the bytes of the libraries, weights, gradients and optimizer state."""
        if self.engine == "native":
            return self._unsharded_model()
        return self._sharded_model()

    def per_token(self, recompute: bool) -> float:
        """Return the bytes of activations that each token of a micro-batch adds."""
        workload = self.workload
        size = self.workload.size
        if not workload.trained:  # inference holds one layer at a time
            return 8 * size.widths / size.layers + 1

        if self.device == "cuda" and size.gated_widths:
            residual_bytes = self._residual_bytes()
            all_layers = self._kept_by_llamas_layers(residual_bytes)
        else:
            residual_bytes = 4
            all_layers = self._autocast_bytes() * KEPT_PER_WIDTH * size.widths
        all_layers += self._kept_scores()
        if workload.lora_dropout:  # each adapter keeps an input of its own, and a mask
            all_layers += (self.value_bytes + 1) * size.widths / 2
        one_layer = all_layers / size.layers
        # A frozen layer frees its activations at once, so at least one layer's are held.
        kept_layers = max(1.0, size.layers * (1 - workload.frozen_depth))

        if recompute:  # each layer's input, and one layer's activations with their gradients
            kept = residual_bytes * size.hidden * kept_layers + 2 * one_layer
        elif self.device == "cuda":  # with one layer's gradients
            kept = (kept_layers + 1) * one_layer
        else:
            kept = kept_layers * one_layer
        if workload.writes and (workload.whole_logits or self.device == "xla"):
            kept += LOGIT_BYTES * size.vocabulary
        return kept

    def _unsharded_model(self) -> float:
        """Return the bytes that a worker with the whole model needs, apart from activations."""
        workload = self.workload
        size = self.workload.size
        temporary = 0
        if self.device != "cpu":  # A CPU adds the embedding table's gradient by rows.
            temporary += self._table_gradient()
        if self.precision != "fp32":  # autocast's copies
            temporary += 2 * workload.trained
        if workload.quantized:  # a layer's matrices are unpacked in turn
            temporary += self.value_bytes * size.layer_weights // size.layers
        return LIBRARIES[self.device] + self._weights() + self._training_state() + temporary

    def _sharded_model(self) -> float:
        """Return the bytes that a worker needs under a sharded engine, without activations."""
        workload = self.workload
        size = self.workload.size
        weights = self._weights()
        weight_shards = self.shards
        state = self._training_state()
        gathered = self.value_bytes * self._gathered_weights()
        if workload.is_full_fine_tuning:  # The gathered weights have whole gradients too.
            gathered *= 2

        if self.engine == "deepspeed":  # all weights in the compute precision, beside fp32 masters
            weights = self.value_bytes * size.weights
            state += 4 * workload.trained
            if workload.zero_stage == 2:  # Stage 2 doesn't shard the weights.
                weight_shards = 1
                gathered = 0
            if workload.offload and self.device != "cpu":
                state = 0
                if workload.zero_stage != 2:
                    weights = 0
        shard = weights / weight_shards + state / self.shards
        return LIBRARIES[self.device] + shard + gathered + self._table_gradient()

    def _training_state(self) -> int:
        """Return the bytes of the fp32 gradients and the optimizer state."""
        return self.workload.trained * (4 + OPTIMIZER_BYTES[self.workload.optimizer])

    def _table_gradient(self) -> int:
        """Return the bytes of the temporary dense gradient of the embedding tables."""
        # A language model's output layer may train although its embeddings are frozen.
        has_frozen_tables = self.workload.frozen and not self.workload.writes
        if has_frozen_tables or not self.workload.is_full_fine_tuning:
            return 0
        return 4 * self.workload.size.table_weights

    def _gathered_weights(self) -> float:
        """Count the weights that are gathered at once: the embeddings, the head and two layers."""
        return self.workload.size.table_weights + 2 * self._weights_per_layer()

    def _autocast_bytes(self) -> float:
        """Return the mean bytes of an activation value. Norms and residuals stay in fp32."""
        return 4 if self.precision == "fp32" else 2.5

    def _weights(self) -> float:
        """Return the bytes of the model's weights.

        Those under an adapter are in the compute precision or in 4 bits, and all others in fp32.
        """
        workload = self.workload
        size = self.workload.size
        frozen = 0 if workload.is_full_fine_tuning else size.weights
        quantized = size.layer_weights - size.unquantized_weights if workload.quantized else 0
        unquantized = frozen - quantized
        in_fp32 = workload.trained + workload.frozen
        return 4 * in_fp32 + QUANTIZED_BYTES * quantized + self.value_bytes * unquantized

    def _weights_per_layer(self) -> float:
        return self.workload.size.layer_weights / self.workload.size.layers

    def _residual_bytes(self) -> int:
        """Return the bytes of a value in the residual stream, which has the embeddings' dtype."""
        if self.engine == "native" and self.workload.is_full_fine_tuning:
            return 4
        return self.value_bytes

    def _kept_by_llamas_layers(self, residual_bytes: int) -> float:
        """Return the bytes that Llama-style layers keep of each token for the backward pass."""
        size = self.workload.size
        # Of what enters and leaves the matrices, the MLP's product is made again. Of the hidden
        # size, two results go straight into the stream, and three inputs are another matrix's too.
        values = size.widths - size.gated_widths - 5 * size.hidden * size.layers
        if self.precision != "bf16":  # without flash, keys and values are repeated for each head
            values += 2 * size.hidden * size.layers
        return self.value_bytes * values + residual_bytes * size.norm_widths

    def _kept_scores(self) -> float:
        """Return the bytes of attention scores that one token keeps for the backward pass."""
        size = self.workload.size
        length = self.workload.longest
        if size.holds_scores or self.device == "xla":
            copies = 3.0 if size.drops_scores else 2.0
            if self.device == "cuda":  # where autocast keeps a softmax in fp32 too
                copies += 1.5
        elif self.device == "cpu":  # tiles keep one copy, of examples up to 512 tokens
            copies = min(1.0, 512 / max(1, length))
        else:
            return 0
        return self._autocast_bytes() * copies * size.heads * length * size.layers

    def _logit_chunk(self) -> float:
        """Return the bytes of the logits that the chunked loss holds at once."""
        if not self.workload.writes or self.device == "xla":
            return 0
        logits = 2**27 if self.device == "cuda" else 2**24
        return LOGIT_BYTES * max(logits, 128 * self.workload.size.vocabulary)

    def _fsdp2_peak(self, tokens: int, activations: float) -> float:
        """Return a worker's peak bytes under FSDP2, for micro-batches of `tokens` tokens.

        The peak comes either at the start of the backward pass, with all activations, or at its
        end, with all gradients.
        """
        workload = self.workload
        optimizer_state = workload.trained * OPTIMIZER_BYTES[workload.optimizer]
        held = (self._weights() + optimizer_state) / self.shards
        held += LIBRARIES["cuda"] + self.value_bytes * self._gathered_weights()

        gradients = 4 * workload.trained / self.shards
        examples = math.ceil(workload.step_examples / (self.shards * self.replicas))
        is_one_micro_batch = 0 < examples * workload.longest <= tokens
        at_start = activations
        if not is_one_micro_batch:  # Earlier micro-batches have left their gradients.
            at_start += gradients
        at_end = gradients

        if workload.is_full_fine_tuning:  # whole gradients, and the copies that are sent
            sent_bytes = 2 if self.precision == "bf16" and self.replicas == 1 else 4
            gradient_bytes = self.value_bytes + sent_bytes
            tables = workload.size.table_weights
            layer = self._weights_per_layer()
            at_start += self.value_bytes * tables / 2 + gradient_bytes * layer
            at_end += gradient_bytes * (tables + layer)
        return held + max(at_start, at_end)

    def _self_check(self) -> float:
        """Return the GPU bytes that the check of the fast path needs before training.

        A model that is too small to need a proxy model is checked on the GPU in fp32, with two sets
        of gradients.
        """
        if self.device != "cuda" or self.engine != "native" or self.workload.size.weights > LARGE:
            return 0
        in_fp32 = replace(self, precision="fp32")._weights()
        return LIBRARIES["cuda"] + in_fp32 + 8 * self.workload.trained
