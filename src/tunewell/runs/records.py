"""The typed contents of a run's JSON files. `RunFolder` reads and writes them.

A field's name is its key on disk, so renaming one breaks stored runs. A record writes only the
keys that it was read with or has been given, and keeps those that it doesn't know.
"""

from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

RunKind = Literal["training", "merge"]
Row = dict[str, Any]  # one row of a table in the report
ACTIVE_STATES = ("queued", "running")
# A finding of the verdict that starts with these words quotes cells of the user's rows.
WEAK_SLICES = "It is worse, beyond noise, on "


class Record(BaseModel):
    """A JSON object with typed fields. Setting a field to None removes it from the file."""

    # Most commands read few kinds of record, so each validator is built on first use.
    model_config = ConfigDict(extra="allow", defer_build=True)

    file_stem: ClassVar[str]
    _original: dict[str, Any] = PrivateAttr(default_factory=dict)

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        """Build a record from JSON. Raise `ValueError` for a missing key or a wrong type."""
        record = cls.model_validate(content)
        record._original = dict(content)
        return record

    def to_dict(self) -> dict[str, Any]:
        """Returns the JSON object, with its keys in the order in which they were read."""
        current = self.model_dump(exclude_unset=True)
        content = {}
        for key, value in (self._original | current).items():
            was_null = key in self._original and self._original[key] is None
            if value is not None or was_null:
                content[key] = value
        return content

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some fields changed."""
        return self.model_copy(update=changes)


class Status(Record):
    """How far a run has got, and which process is working on it."""

    file_stem = "status"

    state: str  # queued, running, succeeded, failed, cancelled or interrupted
    attempt: int = 0
    step: int = 0
    created: float | None = None
    heartbeat: float = 0.0
    log_start: int = 0  # the byte of log.txt at which the latest attempt begins
    steps: int | None = None
    host: str | None = None
    pid: int | None = None
    reason: str | None = None  # why it failed, stopped or waits

    # Added by whoever asks the run's cluster, and never stored.
    slurm_job: str | None = None
    ray_job: str | None = None
    cluster: str | None = None
    folder_on_cluster: str | None = None

    @property
    def is_active(self) -> bool:
        """Whether the run is queued or running."""
        return self.state in ACTIVE_STATES


class _Part(BaseModel):
    """An object inside a record."""

    model_config = ConfigDict(extra="allow", defer_build=True)


class NodeNeeds(_Part):
    """What each node of a cluster checks before it trains."""

    paths: list[str] = []  # the paths that the node must be able to see
    checkpoint_bytes: int = 0


class MergeSource(_Part):
    """The adapter that a merge folds into its base model."""

    adapter: str  # a folder or a Hub id; for a checkpoint, its run
    revision: str
    trained: bool  # by a tunewell run, whose job the merge inherits
    step: int | None  # of the checkpoint
    precision: str  # or auto, for that of the base model's files
    base: str | None = None  # the base model, if it is not where the adapter says


class MergeOrder(_Part):
    """A merge as the user typed it, until its Ray cluster has resolved it to a `MergeSource`."""

    source: str
    overrides: list[str]


class Setup(Record):
    """The choices and facts that were recorded before a run's work began."""

    file_stem = "setup"

    fingerprints: dict[str, str] | None = None  # of the input files, by job key
    data: dict[str, Any] | None = None  # counts of rows, lengths and labels
    hardware: dict[str, Any] | None = None  # the compute plan of the latest attempt
    defaulted: list[str] | None = None  # the job's keys that tunewell has filled in
    needs: NodeNeeds | None = None
    merge: MergeSource | None = None
    merge_order: MergeOrder | None = None

    @property
    def kind(self) -> RunKind:
        """Whether the run trains or merges. It is derived, since no run stores its kind."""
        if self.merge or self.merge_order:
            return "merge"
        return "training"

    @property
    def is_checked(self) -> bool:
        """Whether the job has been checked, which for a Ray run happens on the cluster."""
        return self.merge is not None or self.fingerprints is not None

    @property
    def is_foreign_merge(self) -> bool:
        """Whether this merges an adapter that no tunewell run trained, so that it has no data."""
        return self.merge is not None and not self.merge.trained


class Summary(Record):
    """A finished run's metrics. Most have flat keys such as `eval/loss`: see `select`."""

    file_stem = "summary"

    task: str | None = None
    steps: int = 0
    best_step: int | None = None

    def select(self, *prefixes: str) -> dict[str, Any]:
        """Returns the entries whose keys start with one of `prefixes`."""
        return {key: value for key, value in self.to_dict().items() if key.startswith(prefixes)}


class EvaluationDetails(Record):
    """The tables of the best evaluation. Which of them there are depends on the task."""

    file_stem = "evaluation"

    step: int | None = None
    per_class: list[Row] = []
    confusions: list[Row] = []
    confident_errors: list[Row] = []
    failed_queries: list[Row] = []
    coverage_curve: list[Row] = []
    samples: list[Row] = []


class UntunedScores(Record):
    """The untuned model's sample answers, and its scores under keys such as `eval/loss`."""

    file_stem = "before"

    samples: list[Row] = []
    # A linear probe's score on the frozen model, by the run's metric and on the verdict's rows.
    frozen: float | None = None

    @property
    def scores(self) -> dict[str, float]:
        """The metrics under keys such as `eval/loss`, without any that were not finite."""
        entries = self.to_dict().items()
        return {key: value for key, value in entries if "/" in key and value is not None}


class TeacherState(Record):
    """Progress in caching a distillation teacher's outputs in `teacher.bin`.

    Once that is done, `figures` holds the teacher's scores, size and speed.
    """

    file_stem = "teacher"

    examples: int = 0
    width: int = 0
    figures: dict[str, int | float] = {}


class MemoryLimits(Record):
    """The smaller settings that a run went on with after it ran out of memory."""

    file_stem = "shortage"

    under: list[Any]  # the hardware and the job's keys for which the limits hold
    limits: dict[str, Any]  # fields of the compute plan


class SlurmJob(Record):
    """The Slurm job of the latest attempt."""

    file_stem = "slurm"

    log_start: int = 0  # the byte of log.txt at which the job's output begins
    job_id: str | None = Field(default=None, pattern=r"^[0-9]+$")  # None until sbatch has answered
    cluster: str | None = None  # if it was sent to one by name
    ended: bool = False  # the status is final, so Slurm needn't be asked


class RayJob(Record):
    """The Ray job of the latest attempt, and how to find its cluster again."""

    file_stem = "ray"

    cluster: str = Field(pattern=r"^(\w[\w.-]*|\w+://.*)$")  # a name or an address
    namespace: str | None = Field(default=None, pattern=r"^\w[\w.-]*$")  # on Kubernetes
    context: str | None = None  # of the kubeconfig
    submission: str = Field(pattern=r"^\w[\w.-]*$")  # Ray's job id, which goes into a URL
    folder: str  # the run's path on the cluster
    mounted: bool = True  # if not, the folder on this machine is a mirror
    ending: dict[str, str] | None = None  # once the job is over: corrections to an active status


class TrackerState(Record):
    """What one tracker has been sent. Its file is named after the tracker."""

    place: list[Any] | None = None  # the server or project that the other fields are about
    sent: int = 0  # lines of metrics.jsonl
    precision: str | None = None  # in which those lines were computed
    run_id: str | None = None  # in MLflow or W&B
    experiment_id: str | None = None  # in MLflow
    model_uri: str | None = None  # in MLflow
    step: int = 0  # of the last checkpoint that went to the Hub
    offline: bool = False  # W&B has only written files, so far
    has_all: list[Any] | None = None  # the destination that holds the whole finished run


class SweepTrial(_Part):
    """One trial of a sweep: the values that it tried, and its result."""

    run: str  # its name; it stands beside the sweep's folder
    values: dict[str, Any]
    state: str  # running, succeeded, pruned or failed
    score: float | None = None
    reason: str | None = None  # why it failed
    bar: list[tuple[float, float]] = []  # the scores by which it is pruned, as in its job
    curve: list[tuple[float, float]] = []  # each evaluation's share of the steps, and its score


class SweepRecord(Record):
    """A sweep's trials. It lies in the sweep's own folder, which is no run."""

    file_stem = "sweep"

    identity: str  # a hash of the job, the search space and the data
    trials: list[SweepTrial]
    space: dict[str, Any] = {}
    metric: str | None = None
    higher_is_better: bool = True
    best: str | None = None  # the winner's run, once all trials have ended
    job: str | None = None  # the winner's, as YAML
