"""Fits a checkpoint that an earlier tunewell wrote to the network that today's code builds.

The two can differ in four ways, each of which shows in the names and shapes of the weights:

- A multimodal model was loaded as its language model alone, whose weights have shorter names.
- `all-linear` was PEFT's, which adapts other layers of a mixture of experts, at other ranks.
- The embeddings of untrained chat tokens were frozen.
- Weights were trainable that are now frozen, such as Marian's position tables.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from safetensors import SafetensorError

from tunewell.console import warn
from tunewell.errors import listed
from tunewell.job import migrate
from tunewell.job.schema import Job
from tunewell.models import adapters, parts
from tunewell.models.network import Network
from tunewell.models.spec import ModelSpec
from tunewell.models.weights.pieces import Joined
from tunewell.runs.checkpoints import Checkpoints
from tunewell.runs.folder import RunFolder, saved_steps

TOKEN_ROWS = "trainable_tokens_delta"  # PEFT's name for embedding rows that train beside LoRA
# LoRA's first matrix, [rank, inputs].
_DOWN_PROJECTION = re.compile(
    r"base_model\.model\.(?P<layer>.+?)(\.base_layer)*\.lora_(embedding_)?A\..+"
)


def newest_weights(folder: RunFolder) -> Joined:
    """Open the weights of a run's newest readable checkpoint. They are empty if it has none."""
    checkpoints = Checkpoints(folder.checkpoints, keep=1)
    for step in saved_steps(folder.checkpoints):
        with suppress(OSError, ValueError, SafetensorError):
            weights = checkpoints.load(step, "weights")
            if weights:
                return weights
    return Joined()


def keep_adapter_layout(job: Job, spec: ModelSpec, weights: Joined) -> None:
    """Set `lora.targets` to a checkpoint's layers, if the job would adapt other layers today."""
    if not job.lora or spec.source.base:  # An earlier adapter brings its own targets.
        return
    model = spec.meta_model
    stored_ranks: dict[str, int] = {}  # by layer; that of experts is summed over the experts
    for name, shape in weights.shapes.items():
        match = _DOWN_PROJECTION.fullmatch(name)
        if match:
            layer = _without_towers(match["layer"])
            stored_ranks[layer] = max(shape[0], stored_ranks.get(layer, 0))

    def rank_of(layer: str) -> int:
        return stored_ranks.get(_without_towers(layer), 0)

    today = adapters.adapted(job.lora, model)
    layers = list(filter(rank_of, parts.adaptable(model, [".*"]).modules))
    experts = [name for name in today.experts if rank_of(name.rpartition(".")[0])]
    if stored_ranks and (experts != today.experts or not set(layers) <= set(today.modules)):
        job.lora = job.lora.model_copy(update={"targets": layers + experts})
    # For some mixtures PEFT gave the fused gate and up matrices the rank of two adapters.
    for name in experts:
        rank = rank_of(name.rpartition(".")[0]) // len(model.get_parameter(name))
        if name.endswith(".gate_up_proj") and rank != job.lora.rank:
            job.lora.other_ranks[r".*\.gate_up_proj"] = rank


def _without_towers(name: str) -> str:
    """Return the name that a weight of a multimodal model has in its language model alone."""
    return name.replace("language_model.", "")


class Fitting:
    """Presents a checkpoint's tensors with the names and shapes that a network expects.

    Build it before an engine shards the network, since it copies the starting values of the token
    rows that a checkpoint may lack. A checkpoint that already fits is passed through.
    """

    def __init__(self, network: Network) -> None:
        trained = network.trained()
        all_names = [name for name, _ in network.model.named_parameters()]
        self._todays_names = {_without_towers(name): name for name in all_names}
        self._todays_names |= {name: name for name in all_names}
        self._frozen = set(all_names) - set(trained)
        self._starting_rows = {
            name: weight.detach().to("cpu", copy=True)  # [tokens, hidden]
            for name, weight in trained.items()
            if TOKEN_ROWS in name
        }
        self._has_router_loss = bool(network.router_coefficient)

    def weights(self, stored: Joined) -> Joined:
        """Rename and resize an older checkpoint's weights to match today's network.

        Embedding rows that the checkpoint lacks get their starting values.
        """
        fitted = self._renamed(stored)
        for name in self._grown(fitted):
            rows = self._starting_rows[name].clone()
            if name in fitted:
                rows[: fitted.shapes[name][0]] = fitted[name]
            fitted.put(name, rows)
        return fitted

    def optimizer_state(self, stored: Joined, stored_weights: Joined) -> Joined:
        """Rename and resize an older checkpoint's optimizer state to match today's network.

        The state of embedding rows that the checkpoint lacks starts at zero.
        """
        fitted = self._renamed(stored)
        weights = self._renamed(stored_weights)
        for name in self._grown(weights):
            for key, shape in list(fitted.shapes.items()):
                if key.startswith(f"{name}/") and shape[:1] == weights.shapes[name][:1]:
                    state = fitted[key]
                    missing = len(self._starting_rows[name]) - len(state)
                    fitted.put(key, torch.cat([state, state.new_zeros(missing, *shape[1:])]))
        return fitted

    def differences(self, stored_weights: Joined, optimizer_state: Joined) -> list[str]:
        """Return a sentence for each way in which training has changed since a checkpoint."""
        sentences = []
        if self._grown(self._renamed(stored_weights)):
            sentences.append("The embeddings of untrained chat tokens now train too.")
        # A weight without optimizer state never had a gradient, so freezing it changes nothing.
        updated = {self._todays_name(key.rpartition("/")[0]) for key in optimizer_state}
        frozen = sorted(updated & self._frozen)
        if frozen:
            sentences.append(
                f"These weights return to the base model's, and stay frozen: {listed(frozen, 3)}."
            )
        if self._has_router_loss:
            sentences.append("The router's load-balancing loss is now added.")
        return sentences

    def _todays_name(self, name: str) -> str:
        return self._todays_names.get(name, name)

    def _renamed(self, stored: Joined) -> Joined:
        """Give weights or optimizer state today's names, and leave out those of frozen weights."""
        old_keys = {}
        for key in stored:
            name, slash, slot = key.partition("/")
            name = self._todays_name(name)
            if name not in self._frozen:
                old_keys[name + slash + slot] = key
        return stored.renamed(old_keys)

    def _grown(self, weights: Joined) -> list[str]:
        """Return the names of trainable embedding rows that `weights` lacks or has fewer of."""
        return [
            name
            for name, rows in self._starting_rows.items()
            if name not in weights or weights.shapes[name][0] < len(rows)
        ]


class FittedCheckpoints(Checkpoints):
    """A run's checkpoints, whose tensors are renamed and resized on loading if they are old."""

    def __init__(self, network: Network, *arguments: Any) -> None:
        """Adapt checkpoints to `network`. The other `arguments` go to `Checkpoints`."""
        super().__init__(*arguments)
        self._fitting = Fitting(network)

    def load(self, step: int, part: str) -> Joined:
        weights = super().load(step, "weights")
        if part == "weights":
            return self._fitting.weights(weights)
        return self._fitting.optimizer_state(super().load(step, part), weights)

    def warn_of_differences(
        self, step: int, job: Job, first_facts: Mapping[str, Any], facts: Mapping[str, Any]
    ) -> None:
        """Tell the user if the run of an upgraded job trains differently after this step.

        Args:
            step: The step of the checkpoint from which the run resumes.
            job: The run's job.
            first_facts: What the run recorded about its examples when it began.
            facts: The same facts about today's examples.
        """
        if not migrate.before_upgrade(job):
            return
        sentences = self._fitting.differences(
            super().load(step, "weights"), super().load(step, "optimizer")
        )
        if any(first_facts.get(key, facts[key]) != facts[key] for key in ("rows", "tokens")):
            sentences.append(
                f"Its rows now give {_size(facts)}, and gave {_size(first_facts)}. So its batches "
                "and any holdout change, and scores from before and after may not compare."
            )
        elif _held_out_other_documents(job, first_facts):
            sentences.append(
                "Other documents are now held out, which it may have trained on. So its scores "
                "from here on may be too good."
            )
        if sentences:
            opening = "This run began under an earlier tunewell, and now trains differently."
            warn(" ".join([opening, *sentences]))


def _held_out_other_documents(job: Job, first_facts: Mapping[str, Any]) -> bool:
    """Return whether a run chose its holdout by a hash of plain documents that has changed."""
    has_holdout = job.data.eval is None and first_facts.get("rows", {}).get("eval")
    had_old_hash = "lost_tokens" not in first_facts  # That fact came in with today's hash.
    return bool(job.task == "sft" and job.data.columns.text and has_holdout and had_old_hash)


def _size(facts: Mapping[str, Any]) -> str:
    return f"{facts['rows']['train']:,} training examples of {facts['tokens']:,} tokens"
