"""A worker's peak memory, calculated from the model's shapes alone.

It leaves out what the `gated` and `fused-attention` fast paths save, which only some runs have.
"""

from dataclasses import dataclass

GIB = 2**30
LIBRARIES = {"cpu": 0.55 * GIB, "mps": 0.55 * GIB, "cuda": GIB, "xla": 0.1 * GIB}
KEPT_PER_WIDTH = 1.1  # values kept for the backward pass, for each that enters or leaves a matrix
HEAP_GAPS = 1.4  # from keeping freed memory, which a CPU does unless it recomputes
OPTIMIZER_BYTES = {"adamw": 8, "adafactor": 0, "sgd": 0}
QUANTIZED_BYTES = 0.52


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


@dataclass(frozen=True)
class Demand:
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

    @property
    def every_weight(self) -> bool:
        return self.trained >= self.size.weights


@dataclass(frozen=True)
class Footprint:
    demand: Demand
    device: str
    precision: str
    engine: str
    shares: int  # among which a sharded engine divides the model

    @property
    def width(self) -> int:
        return 4 if self.precision == "fp32" else 2

    def model(self) -> float:
        """The libraries, the weights, their gradients and the optimizer's state."""
        demand, size, zero = self.demand, self.demand.size, self.engine == "deepspeed"
        frozen = 0 if demand.every_weight else size.weights
        packed = size.layer_weights if demand.quantized else 0
        weights = 4 * demand.trained + QUANTIZED_BYTES * packed
        weights += (frozen - packed) * (4 if zero else self.width)
        state = demand.trained * (4 + OPTIMIZER_BYTES[demand.optimizer])
        tables, layer = size.weights - size.layer_weights, size.layer_weights / size.layers
        passing = 4 * tables * demand.every_weight  # a table's gradient is made, and then added
        if self.engine == "native":
            passing *= self.device != "cpu"  # which adds it by rows
            passing += 2 * size.weights * (demand.every_weight and self.width == 2)  # autocast's
            return LIBRARIES[self.device] + weights + state + passing
        if zero and demand.offload and self.device != "cpu":
            weights, state = weights * (demand.zero_stage == 2), 0
        whole = zero and demand.zero_stage == 2
        gathered = 0 if whole else (tables + 2 * layer) * (8 if demand.every_weight else self.width)
        own = weights / (1 if whole else self.shares) + state / self.shares
        return LIBRARIES[self.device] + own + gathered + passing

    def per_token(self, recompute: bool) -> float:
        size, length = self.demand.size, self.demand.longest
        if not self.demand.trained:  # one layer at a time
            return 8 * size.widths / size.layers + 1
        by_hand = size.holds_scores or self.device == "xla"
        # A CPU's tiles keep one copy of the attention weights, of examples up to 512 tokens.
        tiled = (self.device == "cpu") * min(1.0, 512 / max(1, length))
        copies = 2 + size.drops_scores if by_hand else tiled
        # Autocast leaves norms and the residual stream in fp32.
        width = 4 if self.width == 4 else 2.5
        every = width * (KEPT_PER_WIDTH * size.widths + copies * size.heads * length * size.layers)
        kept = 4 * size.hidden * size.layers + 2 * every / size.layers if recompute else every
        return kept + 12 * size.vocabulary * (self.demand.writes and self.device == "xla")

    def peak(self, tokens: int, recompute: bool) -> float:
        chunk = (
            12
            * max(2**27 if self.device == "cuda" else 2**24, 128 * self.demand.size.vocabulary)
            * self.demand.writes
        )
        tokens = max(self.demand.longest, min(tokens, self.demand.step_tokens or tokens))
        passing = tokens * self.per_token(recompute) + chunk * (self.device != "xla")
        return self.model() + passing * (HEAP_GAPS if self.device == "cpu" and not recompute else 1)
