"""`Head`, the base class of all heads. Its defaults suit one that gives logits for each token."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tunewell.data.labels.targets import Targets
from tunewell.models.heads.card_code import CardCode, Usage, plain_source

if TYPE_CHECKING:
    from pathlib import Path

    from torch import Tensor

    from tunewell.data.media.base import Media
    from tunewell.job.schema import Job
    from tunewell.models.batch import Batch
    from tunewell.models.heads.protocols import NetworkView, Probe, SpecView
    from tunewell.models.loading.source import ModelSource
    from tunewell.models.sentences import SentenceHead


class Head:
    """The last layers of a model, and all that the rest of tunewell must know about them.

    A head has no state. To add one, write a subclass, make one instance of it, and list that in
    `registry.HEADS`. Only the first five attributes have no default.
    """

    title: ClassVar[str]  # for messages, as in "the model is a classifier"
    auto_class_name: ClassVar[str]  # the class of transformers that loads it
    class_endings: ClassVar[tuple[str, ...]]  # suffixes of a saved config's `architectures`
    # PEFT's names for the task. An adapter that has any of them is taken to have this head.
    task_types: ClassVar[tuple[str, ...]]
    pipeline_tag: ClassVar[str]  # the task's name on the Hub

    # What it reads and what it gives

    media: ClassVar[Media | None] = None  # the kind that the model is given in place of tokens
    has_tokenizer: ClassVar[bool] = True
    # The field of an example that is read beside the tokens, and its value if a task gives none.
    token_field: ClassVar[str] = "token_type_ids"
    token_field_default: ClassVar[int] = 0
    # Whether a text may hold the mask token, which is then no mistake.
    reads_mask_token: ClassVar[bool] = False
    # The topics in data/checks/unread.py whose columns deserve a warning if they are not read.
    column_topics: ClassVar[tuple[str, ...]] = ()
    is_generative: ClassVar[bool] = False
    # Whether it gives logits for the whole vocabulary, which then take much of the memory.
    scores_vocabulary: ClassVar[bool] = False
    # Whether it gives a score for each label of a whole input, as `--top-k` needs.
    scores_labels: ClassVar[bool] = False
    output_name: ClassVar[str] = "logits"  # in a prediction, unless the task names its own

    # Jobs

    default_max_length: ClassVar[int] = 512  # before the model's own limit is applied
    # The roles whose columns hold the labels that the last layer is sized for.
    label_roles: ClassVar[tuple[str, ...]] = ()
    label_kind: ClassVar[str | None] = None  # the `Targets.kind`, unless the job decides it
    # The keys of `Targets.settings`. A task sets them from its training rows, and they are saved
    # in the model's config under these names.
    settings: ClassVar[tuple[str, ...]] = ()

    # Fast paths

    fast_paths: ClassVar[tuple[str, ...]] = ()  # the head-specific fast paths that suit it
    # The ways in which it may pool an example's tokens. Under XLA the self-check finds the model's.
    poolings: ClassVar[tuple[str, ...]] = ()

    # Other programs

    # If PEFT has no such task type, an adapter notes its model's class instead.
    is_known_to_peft: ClassVar[bool] = True
    library: ClassVar[str] = "transformers"  # the library that loads the saved model
    requirements: ClassVar[tuple[str, ...]] = ()  # further packages that this library then needs
    # The names of the ONNX model's outputs, or none if it can't be exported. Several names
    # divide the last axis of `read_output` among them.
    onnx_outputs: ClassVar[tuple[str, ...]] = ("logits",)
    # The routes of `serve` that answer for it, the main one first. Empty if it can't be served.
    routes: ClassVar[tuple[str, ...]] = ("/predict",)
    page_view: ClassVar[str] = "fields"  # how the server's page shows a result
    # For a head that has no pipeline in transformers: a static method of the form
    # `f(model, tokenizer, text, ...) -> dict` that gives one row's result. The model card and
    # MLflow get its source, so it must import what it needs and use nothing of tunewell.
    standalone: ClassVar[Callable[..., dict[str, Any]] | None] = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def includes(self, other: Head) -> bool:
        """Return whether `other` is of this head's class or a subclass, and so suits its tasks."""
        return isinstance(other, type(self))

    # Jobs

    @property
    def has_classes(self) -> bool:
        """Whether the last layer is sized for the job's labels."""
        return bool(self.label_roles)

    def job_keys(self, *, reads_labels: bool, has_predictions: bool) -> list[str]:
        """Return the job settings, such as `eval.beams`, that this head adds to its task's."""
        return []

    def sample_fields(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        """Return default per-token fields, such as `loss_mask`, to make `tokens` an example."""
        return {self.token_field: np.full_like(tokens, self.token_field_default)}

    # Recognising and loading a model

    def task_type(self, is_encoder_decoder: bool) -> str:
        """Return PEFT's task type for this head on a model of that kind."""
        return self.task_types[0]

    def auto_class_name_for(self, task_type: str) -> str:
        """Return the name of the auto class that goes with one of the `task_types`."""
        return self.auto_class_name

    def auto_class(self, source: ModelSource, config: Any, task_type: str) -> Any:
        """Return the class of transformers that loads a model with this head."""
        import transformers

        return getattr(transformers, self.auto_class_name_for(task_type))

    def is_named_in(self, config: Any) -> bool:
        """Return whether a saved config names a model class that has this head."""
        return any(name.endswith(self.class_endings) for name in config.architectures or ())

    def is_evident_in(self, source: ModelSource, config: Any) -> bool:
        """Return whether a model's files show for certain that it was saved with this head.

        This outranks an adapter's task type. An adapter may have no config but its base model's, so
        the config counts only for a head whose adapters are saved with one of their own.
        """
        return self.saves_targets and self.is_named_in(config)

    def claims(self, config: Any) -> bool:
        """Return whether this is the only head that the config's architecture can have."""
        return False

    def unsupported(self, spec: SpecView) -> str:
        """Return the message for a model that transformers has no class for with this head."""
        import transformers

        return (
            f"transformers {transformers.__version__} can't run the architecture of "
            f"{spec.source.name} ({spec.config.model_type}) as {self.title}. "
            "Choose another model or task."
        )

    def can_score_untuned(self, spec: SpecView, labels: list[str]) -> bool:
        """Return whether the model is worth evaluating before it is fine-tuned.

        It is if its files hold this head already trained. A new head would only guess.
        """
        return self.is_named_in(spec.config)

    def gives_one_score(self, config: Any) -> bool:
        """Return whether a model with this config gives a single number for a text."""
        return False

    def check_model(self, spec: SpecView) -> None:
        """Refuse a model whose config or tokenizer doesn't suit this head."""

    def adjust_config(self, config: Any, tokenizer: Any) -> None:
        """Change a copy of the model's config before a model is built from it."""

    def own_weights(self, model: Any) -> set[str]:
        """Return the names of the weights that this head adds to the model's body."""
        from tunewell.models.weights import completeness

        return completeness.head_weights(model)

    def fresh_weights(self, model: Any) -> set[str]:
        """Return the names of the weights that may start at random if the files lack them."""
        return self.own_weights(model)

    def needed_to_predict(self, missing: set[str]) -> set[str]:
        """Return those of the `missing` weights without which a saved model can't predict."""
        return missing

    def freeze_fixed_weights(self, model: Any) -> None:
        """Freeze the weights that never train under this head, such as those that it ignores."""

    # Labels, and other things that the training rows decide

    def set_up(self, model: Any, targets: Targets, new: set[str] | None, seed: int) -> None:
        """Adapt a newly loaded model to the job's labels and output settings, the `targets`.

        `new` names the weights that its files lacked. It is None under a saved adapter.
        """
        for name in self.settings:  # The saved values suited the earlier weights.
            vars(model.config).pop(name, None)

    def save_targets(self, model: Any, targets: Targets) -> None:
        """Record in a trained model how its outputs are decoded, for `saved_targets` to read."""
        for name in self.settings:
            if name in targets.settings:
                setattr(model.config, name, targets.settings[name])

    def saved_targets(self, config: Any) -> Targets:
        """Read the labels and output settings from a saved model's config."""
        return Targets(settings=self._settings_in(vars(config)))

    def recorded_targets(self, job: Job, facts: Mapping[str, Any]) -> Targets:
        """Return a run's labels and output settings, from its job and the facts about its data."""
        assert not isinstance(job.data.labels, str)  # a stored job lists them
        kind = self.label_kind or job.data.label_type or "none"
        return Targets(kind, job.data.labels or [], settings=self._settings_in(facts))

    def _settings_in(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: values[name] for name in self.settings if name in values}

    @property
    def saves_targets(self) -> bool:
        """Whether the config holds labels or output settings, and so is saved with adapters."""
        return self.has_classes or bool(self.settings)

    # LoRA

    def trained_in_full(self, model: Any, new: set[str]) -> list[str]:
        """Return the modules that train whole beside an adapter, and are saved with it.

        They are the head's own, and a pooler that is among the `new` weights.
        """
        from tunewell.models.loading import timm_models

        in_body = f"{model.base_model_prefix}."
        poolers = {name for name in new_poolers(new) if name.startswith(in_body)}
        beside_body = {
            name
            for name, module in model.named_children()
            if module is not model.base_model and list(module.parameters())
        }
        return sorted(poolers | beside_body | set(timm_models.head_names(model)))

    def needed_in_adapter(self, missing: set[str]) -> set[str]:
        """Return those of the base model's `missing` weights that an adapter must bring."""
        return {name for name in missing if "pooler" not in name}

    # The forward pass

    def build_pooling(self, spec: SpecView) -> SentenceHead | None:
        """Build the layers that follow the model of transformers, if this head has any."""
        return None

    def read_output(self, output: Any) -> Tensor:
        """Take this head's tensor from what the model of transformers has returned."""
        logits: Tensor = output.logits
        return logits

    def forward(self, network: NetworkView, batch: Batch) -> Tensor:
        """Run the model and return the head's own outputs in fp32, here [tokens, logits]."""
        return network.token_outputs(batch, self.read_output).float()

    def outputs(self, network: NetworkView, batch: Batch) -> Tensor:
        """Return the outputs that predictions are made from, with one row for each sequence.

        By default they are the padded logits, [segments, longest, logits].
        """
        return batch.padded(self.forward(network, batch))

    def probe(self, network: NetworkView, batch: Batch) -> Tensor:
        """Return a scalar loss that depends on all the outputs, and needs no labels.

        At start-up, the fast paths must reproduce the plain model's value and gradients for it.
        """
        return first_class_loss(self.forward(network, batch))

    def probe_for(self, job: Job) -> Probe:
        """Return the loss function with which this job's fast paths are checked at start-up.

        It runs the same code of the fast paths as the job's own loss does.
        """
        return self.probe

    def adapt_to_packing(self, network: NetworkView) -> None:
        """Patch a packed network, if the head expects the rows of a padded batch."""

    def label_scores(
        self, output: Tensor, targets: Targets, *, raw: bool = False
    ) -> list[float] | None:
        """Turn a row of `outputs` into one score for each label, or None unless `scores_labels`."""
        return None

    # Model cards, MLflow and ONNX

    def usage(self, card: CardCode, job: Job, facts: Mapping[str, Any]) -> Usage:
        """Return the model card's example code, which puts a prediction in `result`.

        That prediction is the one that `tunewell predict` gives.
        """
        function = self.standalone
        if function is None:
            return Usage([*card.pipeline("run"), 'result = run("Your text")'])
        examples = [f'"Your {name}"' for name in self.standalone_inputs()]
        return Usage(
            [
                *card.load(),
                f"tokenizer = {card.loads('AutoTokenizer')}",
                f"\n\n{self.standalone_source()}\n",
                f"result = {function.__name__}(model, tokenizer, {', '.join(examples)})",
            ]
        )

    def standalone_source(self) -> str:
        """Return the source of `standalone`, as a function that needs no other name."""
        assert self.standalone is not None
        return plain_source(self.standalone)

    def standalone_inputs(self) -> list[str]:
        """Return the names of the texts that `standalone` needs after the model and tokenizer."""
        assert self.standalone is not None
        parameters = list(inspect.signature(self.standalone).parameters.values())[2:]
        return [each.name for each in parameters if each.default is each.empty]

    def hub_tag(self, facts: Mapping[str, Any]) -> str:
        """Return the model card's `pipeline_tag`, given the facts about the training data."""
        return self.pipeline_tag

    def pipeline_task(self, config: Mapping[str, Any]) -> str | None:
        """Return the pipeline of transformers that gives the model's own answers, if one does."""
        return None if self.standalone else self.pipeline_tag

    def onnx_inputs(self, spec: SpecView) -> list[str]:
        """Return the fields of an example that the ONNX model reads beside the tokenizer's."""
        return []

    def onnx_forward(
        self, model: Any, pooling: SentenceHead | None, inputs: dict[str, Tensor]
    ) -> Tensor:
        """Compute `outputs` from padded inputs, in a way that torch can export."""
        return self.read_output(model(**inputs))

    def lowers_case(self, spec: SpecView) -> bool:
        """Return whether texts are put in lower case before the tokenizer reads them."""
        return False

    def write_onnx_settings(self, folder: Path, spec: SpecView) -> None:
        """Write any further files that users of the ONNX model need."""


def new_poolers(new: set[str]) -> set[str]:
    """Return the names of the pooler modules that have a weight among the `new` ones."""
    return {name.rpartition(".")[0] for name in new if "pooler" in name}


def first_class_loss(logits: Tensor) -> Tensor:
    """Return the summed loss of [rows, classes] logits, as if every row had the first class."""
    if logits.shape[1] > 1:
        logits = logits.log_softmax(-1)
    return -logits[:, 0].sum()
