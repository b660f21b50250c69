"""Every job key, with its type and meaning. `None` stands for a default that is worked out."""

import re
from enum import Enum, auto
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PrivateAttr,
    Tag,
    field_validator,
)

from tunewell.job.values import (
    Amount,
    Candidates,
    ClassWeights,
    ClusterName,
    CountOrAll,
    CountOrAuto,
    Duration,
    EvalInterval,
    FlagOrAuto,
    Gpus,
    Labels,
    Lines,
    Memory,
    Names,
    Option,
    PixelRange,
    References,
    Repository,
    SaveInterval,
    Scalar,
    SlurmTime,
    Switch,
    Threshold,
)

VERSION = 2  # of the job file's format; `migrate` upgrades the earlier ones
LabelType = Literal["single", "multiple", "number"]
SampleType = Literal["uint16", "int16", "uint32", "int32", "int8", "float"]
SOURCES = ("train", "eval", "test", "corpus")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )


class Role(Enum):
    """Marks on the fields of `Columns`, which tell the code that reads data how to treat a role."""

    ANSWER = auto()  # A model learns to produce it, so rows to predict don't have it.
    STRUCTURED = auto()  # Its cells hold lists or objects in place of text.
    OBJECT = auto()  # Its cell may be a single object.
    FURTHER_INPUT = auto()  # It is part of a row's identity, beside the usual input roles.


class Columns(Section):
    """The column that plays each role: a name, a dotted path, a number from 1, or several."""

    text: Names | None = None
    """What a classifier reads, or a document for a language model."""
    text_pair: Names | None = None
    """The second text of a pair."""
    label: Annotated[Names | None, Role.ANSWER] = None
    """A row's class, classes or probabilities; or a column for each class. Beside an answer,
    whether it is a good one."""
    prompt: Names | None = None
    """What a language model is asked."""
    context: Names | None = None
    """A passage that goes with the prompt or the question."""
    response: Annotated[Names | None, Role.ANSWER] = None
    """The answer to learn."""
    system: Names | None = None
    """A system prompt."""
    history: Annotated[Names | None, Role.STRUCTURED] = None
    """The turns before the prompt: pairs of a prompt and a response, or messages."""
    messages: Names | None = None
    """A whole conversation."""
    tools: Annotated[Names | None, Role.STRUCTURED] = None
    """The tools that a conversation may call."""
    input_ids: Names | None = None
    """Token ids, in place of a text."""
    anchor: Names | None = None
    """The query of a pair, for an embedding model or a reranker."""
    positive: Names | None = None
    """A text that belongs to the anchor. A list gives an example for each."""
    negative: Names | None = None
    """A text that does not. A list, or several columns, give several negatives."""
    score: Annotated[Names | None, Role.ANSWER] = None
    """A number to learn."""
    chosen: Annotated[Names | None, Role.ANSWER, Role.OBJECT] = None
    """The better answer of a pair."""
    rejected: Annotated[Names | None, Role.ANSWER, Role.OBJECT] = None
    """The worse one."""
    tokens: Annotated[Names | None, Role.STRUCTURED] = None
    """The words of a sentence, as a list, for a tagger."""
    tags: Annotated[Names | None, Role.ANSWER, Role.STRUCTURED] = None
    """A tag for each of those words."""
    spans: Annotated[Names | None, Role.ANSWER, Role.STRUCTURED] = None
    """The entities of a text, each with its first character, its end and its label."""
    question: Annotated[Names | None, Role.FURTHER_INPUT] = None
    """A question whose answer is a part of the context."""
    answers: Annotated[Names | None, Role.ANSWER, Role.STRUCTURED, Role.OBJECT] = None
    """The parts of the context that answer it, each with its text and its first character. None
    if the context has no answer."""
    image: Names | None = None
    """A path from the data file's folder, a data URL or bytes. Beside a prompt, also a list."""

    @classmethod
    def marked(cls, mark: Role) -> tuple[str, ...]:
        """Return the roles that carry a mark."""
        return tuple(role for role, field in cls.model_fields.items() if mark in field.metadata)

    def roles(self) -> dict[str, list[str]]:
        return {role: names for role, names in self if names}


class Source(Section):
    path: Names
    """A file, a glob, a list of files, a Hub id, or a folder: of documents, of images, or from
    `save_to_disk`."""
    config: str | None = None
    """A Hub data set's configuration."""
    split: str | None = None
    """The split of a Hub data set or a saved `DatasetDict`."""
    revision: str | None = None
    """A Hub data set's branch, tag or commit."""
    sheet: str | None = None
    """An xlsx file's sheet, by name or by number from 1."""
    limit: int | None = Field(None, ge=1)
    """Use a seeded sample of this many rows."""
    each: Literal["line", "file"] | None = None
    """Whether a row is a line or a whole file. Absent: file for a folder or a glob, else line."""
    columns: Columns | None = None
    """This source's own, in place of `data.columns`."""
    weight: float | None = Field(None, gt=0)
    """In a mixture, its part of the examples trained on. Absent: the sources are concatenated."""

    _title: str | None = PrivateAttr(None)

    @property
    def title(self) -> str | None:
        """What messages call rows that came from Python and so have no file of the user's."""
        return self._title

    def titled(self, title: str) -> "Source":
        self._title = title
        return self


def _as_source(value: Any) -> Any:
    return value if isinstance(value, dict | Source) else {"path": value}


AnySource = Annotated[
    Source, BeforeValidator(_as_source, json_schema_input_type=Source | str | list[str])
]
ONE_SOURCE, MIXTURE = "<one source>", "<mixture>"  # which pydantic puts into an error's location


def is_mixture(value: Any) -> bool:
    """A list of paths alone is one source."""
    return isinstance(value, list) and any(isinstance(item, dict | Source) for item in value)


Sources = Annotated[
    Annotated[AnySource, Tag(ONE_SOURCE)] | Annotated[list[AnySource], Tag(MIXTURE)],
    Discriminator(lambda value: MIXTURE if is_mixture(value) else ONE_SOURCE),
    BeforeValidator(lambda value: value, json_schema_input_type=Source | str | list[str | Source]),
]


class Data(Section):
    train: Sources
    """The rows to learn from: one source, or a list of sources to mix."""
    eval: Sources | None = None
    """The rows that choose the best model."""
    holdout: Amount | None = None
    """Training rows set aside when there is no `eval`: a share or a number. 0 evaluates nothing."""
    test: Sources | None = None
    """Rows scored once, at the end."""
    corpus: AnySource | None = None
    """Further passages, among which the evaluation's queries search and negatives are mined."""
    mine_negatives: int | None = Field(None, ge=1, le=100)
    """How many hard negatives the starting model finds for each training row."""
    group_by: str | None = None
    """Rows that share this column stay on one side of a holdout."""
    columns: Columns = Field(default_factory=Columns)
    """The column that plays each role: a name, a dotted path, a number from 1, or several to join.
    Absent: guessed."""
    ignore_columns: Names | None = None
    """Columns, and fields of a message, that are left unread on purpose and without a warning."""
    labels: Labels | None = None
    """Names for integer labels: a list (from 0), a name-to-number mapping, or a file with one name
    on each line, a table of numbers and names, or JSON."""
    label_type: LabelType | None = None
    """What a label cell holds. Absent: guessed from the training rows."""
    label_separator: str | None = Field(None, min_length=1)
    """What stands between several labels in one cell. Absent: guessed."""
    out_of_scope: str | None = Field(None, min_length=1)
    """The label of rows that belong to no class, and should be rejected. They are never trained
    on: they are scored, and fit the threshold."""
    query_prefix: str | None = None
    """The text put before each anchor. Absent: the model's own."""
    passage_prefix: str | None = None
    """The text put before each positive and negative. Absent: the model's own."""
    prompt_prefix: str | None = None
    """The text put before each prompt, such as "summarize: ". It is saved with the model."""
    source_language: str | None = Field(None, min_length=1)
    """The language of the prompts, as a translation model spells it: eng_Latn for NLLB, en_XX for
    mBART, en for M2M100. It is saved with the model."""
    target_language: str | None = Field(None, min_length=1)
    """The language of the responses, spelled likewise."""
    template: str = "auto"
    """auto, llama2, alpaca, chatml, instruction-answer, plain, or a Jinja file."""
    template_args: dict[str, Scalar] = Field(default_factory=dict)
    """Variables for the template, such as `enable_thinking: false`."""
    added_tokens: Names | None = None
    """Tokens to add to the vocabulary. Their rows train under LoRA too."""
    loss_on: Literal["response", "last", "all"] = "response"
    """Which tokens a language model learns: every reply, the last reply, or all."""
    max_length: int | None = Field(None, ge=2)
    """The most tokens in one example, or in an encoder-decoder's source. Absent: an embedding
    model's own length; else 512, or 2,048 for a language model, within the model's limit."""
    max_target_length: int | None = Field(None, ge=2)
    """The most tokens in an encoder-decoder's target. Absent: 512, within the model's limit."""
    max_image_size: int | None = Field(None, ge=16)
    """A longer side is shrunk to this many pixels, before the model's own preprocessing. Absent:
    1,024 for a language model, and no limit for a classifier."""
    image_args: dict[str, Scalar | list[Scalar] | dict[str, Scalar]] | None = None
    """Settings of the model's image processor, such as `do_image_splitting: false`. They are saved
    with it."""
    pixel_ranges: dict[SampleType, PixelRange] | None = None
    """The values that become black and white in images of more than 8 bits, by their type, such as
    `uint16: [0, 4095]`. They are saved with the model. Absent: found from the training images."""
    augment: bool | None = None
    """Whether a classifier's training images are cropped and lit a little differently in each
    step. Absent: they are."""
    on_too_long: Literal["truncate", "split", "skip", "refuse"] | None = None
    """What happens to a row beyond `max_length`. split makes several examples of a plain document,
    and truncates any other row. One whose reply is cut away entirely is skipped and counted.
    A tagger reads a long text in windows, and never truncates. Absent: split for plain documents,
    and else truncate."""
    on_bad_row: Literal["refuse", "skip"] = "refuse"
    """What happens to a row that can't be used. A refusal names its file and line, before training;
    skipped rows are listed in the run's `skipped.jsonl`. With skip, a row whose true answer can't
    be read is kept, and gets no reward from the built-in `answer`."""

    def sources(self, split: str) -> list[Source]:
        """Those of one of `SOURCES`: none, one, or a mixture's."""
        value = getattr(self, split) or []
        return value if isinstance(value, list) else [value]

    def all_sources(self) -> list[Source]:
        return [source for split in SOURCES for source in self.sources(split)]


class Lora(Section):
    rank: int = Field(8, ge=1)
    """The inner width of each update."""
    alpha: float | None = Field(None, gt=0)
    """Twice the rank unless set."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """On the adapter's input."""
    targets: Names = Field(default_factory=lambda: ["all-linear"])
    """all-linear (the default), or the names of the layers to adapt, such as q_proj or experts.
    Tied embeddings can't be. A classifier's head always trains in full."""
    variant: Literal["plain", "dora", "rslora"] = "plain"
    """DoRA also learns each row's length. rsLoRA divides alpha by the rank's square root."""
    quantize: Literal["4bit"] | None = None
    """Hold the frozen layers in NF4, through bitsandbytes (QLoRA). It is set for a model that is
    stored in 4 bits."""

    _other_ranks: dict[str, int] = PrivateAttr(default_factory=dict)

    @property
    def other_ranks(self) -> dict[str, int]:
        """The ranks that a resumed checkpoint has in place of `rank`, by a pattern of layers."""
        return self._other_ranks


class Train(Section):
    batch_size: int | None = Field(None, ge=1)
    """Examples in one optimizer step, on all workers together. Absent: by the number of rows."""
    batch_tokens: int | None = Field(None, ge=1)
    """The most tokens in one optimizer step, in place of `batch_size`."""
    epochs: float | None = Field(None, gt=0)
    """Passes over the training rows, also a fraction. Absent: by the number of rows."""
    steps: int | None = Field(None, ge=1)
    """Optimizer steps, in place of `epochs`."""
    learning_rate: float | None = Field(None, ge=0)
    """The highest rate. Absent: by the model's size."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """After the warm-up, whose first step has the rate 0, as in transformers."""
    warmup: Amount = "10%"
    """Steps over which the learning rate rises: a share or a number. A bare 0.1 is refused."""
    weight_decay: float = Field(0.01, ge=0)
    """Applies to matrices, not to biases and norms."""
    clip: float = Field(1.0, ge=0)
    """The largest gradient norm. 0 clips nothing."""
    optimizer: Literal["adamw", "adafactor", "sgd"] = "adamw"
    """Each is set up as in Trainer."""
    dropout: float | None = Field(None, ge=0, lt=1)
    """Replaces every dropout rate of the model. Absent: the model's own."""
    token_dropout: float | None = Field(None, ge=0, lt=1)
    """The chance that a step leaves out a token of a classifier's text. Absent: 0.1 for under 5,000
    rows whose labels a fitted head tells apart well, and otherwise 0."""
    fit_head: bool | None = None
    """Start a classifier from a head that is fitted on the frozen model's pooled features.
    Absent: it does so for a new head on images, or on single texts with a BERT-like encoder."""
    freeze: CountOrAll | None = None
    """Keep the embeddings and this many of the lowest layers as they are. With all, only the head
    trains. Absent: everything trains."""
    vision: bool | None = None
    """Whether a vision-language model's tower and projector train too, in full or with the adapter.
    Absent: they are frozen."""
    class_weights: ClassWeights | None = None
    """balanced, or a weight for each label that is not to weigh 1. Rated answers have the labels
    good and bad."""
    label_smoothing: float | None = Field(None, ge=0, lt=1)
    """The share of each target that is spread over all classes or tokens, as in torch's
    cross-entropy. The evaluation's loss is never smoothed."""
    mask_rate: float | None = Field(None, gt=0, lt=1)
    """The share of tokens that a masked language model has to guess. 0.15 unless set."""
    loss: Literal["dpo", "ipo", "simpo", "orpo"] | None = None
    """The loss on a pair of answers. Absent: the first. The last two need no reference."""
    beta: float | None = Field(None, gt=0)
    """How firmly the model is held to its reference; in SimPO the rewards' scale, and in ORPO the
    odds ratio's weight. Absent: 0.1, or 2 for SimPO."""
    gamma: float | None = Field(None, ge=0)
    """The margin by which SimPO wants the chosen answer to lead. 0.5 unless set."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Fixes the order, the holdout, samples, new weights and dropout."""
    callbacks: References | None = None
    """Functions, each as FILE.py:NAME, to call with each line of `metrics.jsonl` as a dict."""


class Eval(Section):
    every: EvalInterval = "epoch"
    """Steps between evaluations, or epoch. The last step is always evaluated."""
    metric: str | None = None
    """The metric that picks the best model: one of the task's, or your own function as
    FILE.py:NAME. Absent: the task's first. The lower loss breaks a tie."""
    best_by: Literal["metric", "loss"] | None = None
    """What picks the best model. Absent: the metric; but the loss, if the head is fitted, there
    are under 200 rows to evaluate and `eval.metric` is not set."""
    folds: int | None = Field(None, ge=2, le=20)
    """Score by cross-validation with this many folds, in place of a holdout. The final model then
    trains on all rows."""
    slices: Names | None = None
    """Columns of the evaluated rows. Each of their values gets a score of its own."""
    patience: int | None = Field(None, ge=1)
    """Stop after this many evaluations without a gain. Absent: never stop early."""
    repeats: Literal["leave_out", "keep"] | None = None
    """Whether rows to evaluate are scored although the model, or a run that it comes from, trained
    on their input. The verdict says how many there are. Absent: leave_out."""
    threshold: Threshold | None = None
    """The confidence from which a label is given, or auto to choose it on the evaluation rows.
    Absent: auto for multi-label data, and if evaluation rows are out of scope. Any other
    single-label model never abstains."""
    calibrate: bool | None = None
    """Fit a temperature on the evaluation rows, and fold it into the saved head."""
    abstain: bool | None = None
    """Whether a model that answers questions may say that the context has no answer. Absent: it
    may if it was trained on such questions."""
    samples: int | None = Field(None, ge=1)
    """Also answer this many prompts, before tuning and at each evaluation. Absent: 100, if the
    metric needs answers."""
    turns: Literal["last", "all"] | None = None
    """Which replies of a conversation are answered anew. Absent: the last."""
    beams: int | None = Field(None, ge=1, le=64)
    """The width of an encoder-decoder's beam search, which is saved with it. Absent: greedy."""


class Distill(Section):
    teacher: str = Field(min_length=1)
    """A trained model: a Hub id, a model's folder, or an earlier run's folder."""
    temperature: float = Field(2.0, gt=0)
    """Both models' logits are divided by it."""
    weight: float = Field(0.5, gt=0, le=1)
    """The teacher's share of the loss. The labels have the rest."""


class Grpo(Section):
    rewards: Names
    """Each is a function as FILE.py:NAME, a reward model's run, or one of answer:COLUMN,
    regex:PATTERN, json, length and length:TOKENS."""
    weights: list[float] | None = None
    """One for each reward. Absent: they are added as they are."""
    samples: int = Field(8, ge=2)
    """Answers to each prompt, which are compared with each other."""
    max_new_tokens: int = Field(256, ge=1)
    """The longest answer."""
    temperature: float = Field(1.0, gt=0)
    """Used to sample answers, and to compute their log-probabilities."""
    kl: float = Field(0.0, ge=0)
    """The weight of the KL divergence from the model that the run starts with."""
    timeout: Duration = "5m"
    """How long one call of a reward may take. Keep it below `compute.timeout`."""


class Sweep(Section):
    trials: int = Field(8, ge=1)
    """How many runs `tunewell sweep` trains, at most."""
    space: dict[str, Candidates] = Field(min_length=1)
    """For each job key to search: a list of values, or a range as in {log: [1e-5, 1e-3]},
    {uniform: [0, 0.3]} or {int: [2, 6]}."""
    parallel: int | None = Field(None, ge=1)
    """How many trials a cluster runs side by side. Absent: half of them, and at most four."""


class Trial(Section):
    bar: list[tuple[float, float]] = Field(default_factory=list)
    """Pairs of a share of the steps and a score. A trial that is behind by then stops."""


class Save(Section):
    every: SaveInterval = "10m"
    """Steps between checkpoints, epoch, or a time. Each new best and the end are saved too."""
    keep: int = Field(2, ge=1)
    """Checkpoints to keep, counting the best. The newest always stays."""


class Zero(Section):
    file: str | None = None
    """A DeepSpeed JSON file, whose `zero_optimization` section is used."""
    stage: int | None = Field(None, ge=2, le=3)
    """Absent: the file's, or 3."""
    offload: bool | None = None
    """Keep the optimizer's state, and at stage 3 the weights, in the CPU's memory."""


AnyZero = Annotated[
    Zero,
    BeforeValidator(
        lambda value: {"file": value} if isinstance(value, str) else value,
        json_schema_input_type=Zero | str,
    ),
]


class Compute(Section):
    device: Literal["auto", "cpu", "cuda", "mps", "xla"] = "auto"
    """On a CPU, every core within the affinity mask and the cgroup's quota, unless
    `OMP_NUM_THREADS` is set."""
    workers: CountOrAuto = "auto"
    """Processes on each node."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The one key of this section that moves the result, by rounding. On a CPU, auto takes bf16 if
    that measures 1.5 times faster. A model that fails in the lower precision runs in fp32, with a
    warning."""
    engine: Literal["auto", "native", "fsdp2", "deepspeed", "xla"] = "auto"
    """auto shards only a model that needs it."""
    deepspeed: AnyZero | None = None
    """Settings for that engine, or the path of its JSON file."""
    micro_batch_tokens: CountOrAuto = "auto"
    """Tokens in one micro-batch. A longer example goes through alone."""
    recompute: FlagOrAuto = "auto"
    """Gradient checkpointing: recompute activations in the backward pass, to save memory."""
    timeout: Duration = "10m"
    """How long a worker may be silent, or keep the others waiting, before the run fails."""

    @property
    def engine_asked(self) -> str:
        return "deepspeed" if self.engine == "auto" and self.deepspeed else self.engine


class Container(Section):
    image: str = Field(min_length=1)
    """An image that has this version of tunewell, as the runtime names it. Give a file by its
    whole path."""
    runtime: Literal["apptainer", "singularity", "pyxis"] = "apptainer"
    """What starts it."""
    mounts: Names | None = None
    """Further folders, each as PATH or HOST:INSIDE. The run, its data, its model and the caches
    are mounted in any case."""
    python: str = "python3"
    """The interpreter in the image."""


class Slurm(Section):
    file: str | None = None
    """A YAML file of these keys, with a site's settings. The job's own override them. `slurm:
    site.yaml` is short for it."""
    partition: str | None = None
    """Absent: the cluster's default."""
    account: str | None = None
    """Absent: the cluster's default."""
    qos: str | None = None
    """Absent: the cluster's default."""
    constraint: str | None = None
    """Features that the nodes must have."""
    nodes: int = Field(1, ge=1)
    """How many train together."""
    gpus_per_node: Gpus | None = None
    """A number, or a type and a number, as in H100:8. Each gets a worker."""
    cpus_per_node: int | None = Field(None, ge=1)
    """Absent: four for each worker, or as many as the nodes have."""
    memory: Memory | None = None
    """On each node, as in 64G."""
    time: SlurmTime | None = None
    """The limit of one Slurm job, as in 2-00:00:00, at most the partition's. A longer run requeues
    itself."""
    setup: Lines = Field(default_factory=list)
    """Shell lines that run first, in a login shell. The job stops at one that fails."""
    options: dict[str, Option] = Field(default_factory=dict)
    """Further sbatch options, by their long names. true gives a bare flag."""
    srun_options: dict[str, Option] | None = None
    """Further options, written likewise, for the srun that starts each node's workers."""
    container: Container | None = None
    """Run the workers in a container. Absent: in the Python that submits the job."""
    requeues: int = Field(20, ge=0)
    """How often the run may go back into the queue."""
    save_ahead: Duration | None = None
    """How long before the limit the run saves. It must cover a step, an evaluation and a save.
    Absent: a twentieth of the limit, from 15s to 15m; without a limit, 2m."""

    @field_validator("options", "srun_options")
    @classmethod
    def _long_names(cls, options: dict[str, str | bool] | None) -> dict[str, str | bool] | None:
        if options is None:
            return None
        named = {
            name.removeprefix("--").replace("_", "-"): value for name, value in options.items()
        }
        if not all(re.fullmatch(r"[a-z][a-z0-9-]+", name) for name in named):
            raise ValueError("give Slurm's long names, as in {mail-type: END}")
        return named


AnySlurm = Annotated[
    Slurm, BeforeValidator(lambda value: value, json_schema_input_type=Slurm | str)
]


class Ray(Section):
    cluster: ClusterName
    """A name from `cluster list`, or a dashboard's address, whose token comes from
    `RAY_AUTH_TOKEN`, `RAY_AUTH_TOKEN_PATH` or `~/.ray/auth_token`."""
    namespace: str | None = Field(None, pattern=r"^[a-z0-9-]+$")
    """On Kubernetes. Absent: the kubeconfig's."""
    nodes: int = Field(1, ge=1)
    """How many train together."""
    gpus_per_node: int | None = Field(None, ge=0)
    """Absent: all that a node has, or one for each of `compute.workers`."""
    cpus_per_node: int | None = Field(None, ge=1)
    """Absent: all that a node has, but at most eight for each GPU."""
    storage: str | None = Field(None, pattern="^/")
    """The folder, shared by all nodes, in which the run lies. Absent: `/mnt/runs`, or else
    `output`."""
    restarts: int = Field(3, ge=0)
    """How often the run starts again after losing a worker or a node."""
    pass_env: Names | None = None
    """Variables of your shell that go along with the job, by name or as in AWS_*. Their values are
    never stored."""


class Track(Section):
    tensorboard: bool | None = None
    """Write event files into the run's `tensorboard/`."""
    mlflow: Switch | None = None
    """A tracking server's address, or true for `MLFLOW_TRACKING_URI`."""
    experiment: str | None = Field(None, min_length=1)
    """In MLflow. Absent: the run's name."""
    registered_name: str | None = Field(None, min_length=1)
    """Register the model in MLflow under this name."""
    wandb: Switch | None = None
    """A W&B project, or true for `WANDB_PROJECT`."""
    rows: bool | None = None
    """Also send MLflow what quotes your rows: `evaluation.json`, and the report's mistakes and
    sample answers. Absent: it gets a report without them."""


class Hub(Section):
    repo: Repository
    """Where the finished model is uploaded."""
    every_save: bool = False
    """Also upload the newest checkpoint's model, in the background."""
    private: bool = True
    """If true, a repository that is public already is refused."""


class Job(Section):
    """A tunewell job. Only `data.train` is required."""

    version: int = Field(VERSION, ge=1)
    """The job file's format. A job of an earlier version is upgraded as it is loaded."""
    name: str | None = None
    """The run's folder is OUTPUT/NAME. Absent: a fresh numbered name."""
    output: str = "runs"
    """The folder that holds the runs."""
    task: str | None = Field(None, min_length=1)
    """A built-in task, or your own as FILE.py:NAME. Absent: guessed, where the columns leave no
    doubt."""
    model: str = Field(default_factory=str, min_length=1, exclude_if=lambda name: not name)
    """A Hub id, a model's folder, or an earlier run's folder. Absent: a default for the task, the
    language and the hardware."""
    revision: str = "main"
    """The model's branch, tag or commit. The saved job holds the commit."""
    trust_remote_code: bool = False
    """Let the model's repository run its own Python code."""
    data: Data
    """The rows, and how they are read."""
    lora: Lora | None = None
    """Train a LoRA adapter; `lora={}` takes the defaults. Absent: full fine-tuning."""
    distill: Distill | None = None
    """Also learn a teacher's outputs."""
    grpo: Grpo | None = None
    """The rewards to learn from, and how answers are sampled."""
    train: Train = Field(default_factory=Train.model_construct)
    """The keys that decide what is learned."""
    eval: Eval = Field(default_factory=Eval.model_construct)
    """How the best model is chosen."""
    save: Save = Field(default_factory=Save.model_construct)
    """Checkpoints."""
    compute: Compute = Field(default_factory=Compute)
    """The keys that change speed and memory."""
    env: dict[str, str] = Field(default_factory=dict)
    """Environment variables for every worker. A secret is refused, by its name or its value:
    export it."""
    slurm: AnySlurm | None = None
    """Submit the run to Slurm. Absent: train here."""
    ray: Ray | None = None
    """Submit the run to a Ray cluster."""
    track: Track = Field(default_factory=Track.model_construct)
    """Trackers, each of which needs the extra of its name."""
    hub: Hub | None = None
    """Upload the model to the Hub."""
    sweep: Sweep | None = None
    """What `tunewell sweep` searches."""
    trial: Trial | None = None
    """Set by a sweep in each of its runs. Such a run leaves the test rows unscored."""

    _before_upgrade: "Job | None" = PrivateAttr(None)  # see `migrate`
    _has_resolved_data: bool = PrivateAttr(False)
    _given_keys: frozenset[str] | None = PrivateAttr(None)

    def filled_keys(self) -> set[str]:
        """Return the keys of `data`, `lora`, `train` and `eval` that are not at their default."""
        keys = set()
        for name in ("data", "lora", "train", "eval"):
            section = getattr(self, name)
            for key, field in type(section).model_fields.items() if section else ():
                if getattr(section, key) != field.get_default(call_default_factory=True):
                    keys.add(f"{name}.{key}")
        return keys

    def mark_given(self, keys: set[str]) -> None:
        """Note the keys that the user has set, before any default is filled in."""
        self._given_keys = frozenset(keys)

    def defaulted_keys(self) -> list[str] | None:
        """Return the keys that tunewell has filled in, or None if that is unknown."""
        return None if self._given_keys is None else sorted(self.filled_keys() - self._given_keys)

    @property
    def has_resolved_data(self) -> bool:
        """Whether a run has begun with these sources and columns, so that they stay as they are."""
        return self._has_resolved_data

    def mark_data_resolved(self) -> None:
        self._has_resolved_data = True

    @property
    def submitted_to(self) -> str | None:
        if self.slurm:
            return "slurm"
        return "ray" if self.ray else None

    @field_validator("env")
    @classmethod
    def _variables(cls, env: dict[str, str]) -> dict[str, str]:
        names_are_valid = all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in env)
        if not names_are_valid or any("\0" in value for value in env.values()):
            raise ValueError("give names of letters, digits and underscores")
        return {str(name): str(value) for name, value in env.items()}

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version > VERSION:
            raise ValueError(f"this tunewell reads version {VERSION}; upgrade it")
        return version

    @field_validator("name")
    @classmethod
    def _folder_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[^./\\\x00-\x1f][^/\\\x00-\x1f]{0,99}", name):
            raise ValueError(
                "give a folder name of up to 100 characters, with no slash or first dot"
            )
        return name
