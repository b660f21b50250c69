"""One run's folder: finding it, creating it, locking it, and reading and writing its records."""

import itertools
import json
import math
import os
import re
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from tunewell.console import shell_word
from tunewell.errors import Refused, nearest
from tunewell.files import read_json, remove_folder, write_json, write_text
from tunewell.job import migrate, stored
from tunewell.runs.records import (
    EvaluationDetails,
    MemoryLimits,
    RayJob,
    Record,
    RunKind,
    Setup,
    SlurmJob,
    Status,
    Summary,
    TeacherState,
    TrackerState,
    UntunedScores,
)

FORMAT = 1
STOPS = ("cancel", "requeue", "interrupt")
SECONDS_TO_APPEAR = 15
HEARTBEAT_SECONDS = 5
SILENCE_SECONDS = 120  # A run on another host counts as dead after this long without a heartbeat.
WRITER_LOCK = ".lock"  # held by the one process that may write the status
LAUNCHER_LOCK = ".launcher"  # held by the process that starts the workers

R = TypeVar("R", bound=Record)


def finite(values: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy with None in place of NaN and infinity, which JSON lacks."""
    cleaned = dict(values)
    for key, value in values.items():
        if isinstance(value, float) and not math.isfinite(value):
            cleaned[key] = None
    return cleaned


def is_locked(file: Path) -> bool | None:
    """Return whether a process holds a lock file, or None if the folder is read-only."""
    try:
        with FileLock(file, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:
        return None


class RunFolder:
    """The files of one run. Anyone may read them; the status is written only inside `owned`.

    Example:
        folder = RunFolder(Path("runs/intents"))
        if folder.kind == "training" and folder.status().state == "succeeded":
            print(folder.read_summary().select("eval/"))
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.job = path / "job.yaml"
        self.model = path / "model"
        self.checkpoints = path / "checkpoints"
        self.log = path / "log.txt"
        self.report = path / "report.html"
        self.errors = path / "errors.jsonl"
        self.folds = path / "folds"
        self.workers = path / ".workers"
        self.metrics_file = path / "metrics.jsonl"
        self._status = Status(state="queued")  # the owner's copy, which the heartbeat writes
        self._writing_status = threading.Lock()

    # Records

    @property
    def kind(self) -> RunKind:
        """Whether the run trains a model or merges an adapter."""
        return self.read_setup().kind

    def read_status(self) -> Status:
        """Read status.json as it is. Use `status` to also check that its writer is alive."""
        status = self._load(Status)
        if status is None:
            raise self._damaged(Status.file_stem)
        return status

    def read_setup(self) -> Setup:
        """Read setup.json. The record is empty until the job has been checked."""
        setup = self._load(Setup) or Setup()
        migrate.upgrade_fingerprints(setup.fingerprints or {}, self.job)
        return setup

    def read_summary(self) -> Summary:
        """Read the final metrics in summary.json. They are empty until the run finishes."""
        return self._load(Summary) or Summary()

    def read_evaluation(self) -> EvaluationDetails:
        """Read the best evaluation's tables. They are empty until one has given details."""
        return self._load(EvaluationDetails) or EvaluationDetails()

    def read_untuned_scores(self) -> UntunedScores | None:
        """Read the model's scores from before training, or None if it was not scored."""
        return self._load(UntunedScores)

    def read_teacher_state(self) -> TeacherState:
        """Read how many of a distillation teacher's outputs are cached, and its metrics."""
        return self._load(TeacherState) or TeacherState()

    def read_memory_limits(self) -> MemoryLimits | None:
        """Read the limits adopted after running out of memory, or None if it never did."""
        return self._load(MemoryLimits)

    def read_slurm(self) -> SlurmJob | None:
        """Read the run's Slurm job, or None if the latest attempt didn't go to Slurm."""
        return self._load(SlurmJob)

    def read_ray(self) -> RayJob | None:
        """Read the run's Ray job, or None if the latest attempt didn't go to Ray."""
        return self._load(RayJob)

    def read_tracker(self, name: str) -> TrackerState:
        """Read what has been sent to a tracker such as "mlflow". It is empty at first."""
        return self._load(TrackerState, name) or TrackerState()

    def save(self, record: Record) -> None:
        """Write a record to its JSON file in the run's folder, atomically."""
        self.write(record.file_stem, record.to_dict())

    def save_tracker(self, name: str, state: TrackerState) -> None:
        self.write(name, state.to_dict())

    def update_setup(self, **changes: Any) -> None:
        """Changes some fields of `Setup`, and keeps the others."""
        self.save(self.read_setup().replace(**changes))

    def remove(self, record_type: type[Record]) -> None:
        """Delete the JSON file of this type of record, if it exists."""
        self._file(record_type.file_stem).unlink(missing_ok=True)

    def read(self, name: str) -> dict[str, Any]:
        """Returns NAME.json untyped, or an empty dict if it has not been written."""
        file = self._file(name)
        try:
            content = read_json(file)
            is_newer = content["format"] > FORMAT
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, KeyError, TypeError):
            raise self._damaged(name) from None
        if is_newer:
            raise Refused(f"{file} was written by a newer tunewell. Upgrade to open it.")
        return dict(content)

    def write(self, name: str, content: dict[str, Any]) -> None:
        """Replaces NAME.json atomically."""
        write_json(self._file(name), {"format": FORMAT} | finite(content))

    def _load(self, record_type: type[R], name: str | None = None) -> R | None:
        name = name or record_type.file_stem
        content = self.read(name)
        if not content:
            return None
        try:
            return record_type.from_dict(content)
        except ValueError:
            raise self._damaged(name) from None

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.json"

    def _damaged(self, name: str) -> Refused:
        return Refused(f"{self._file(name)} is damaged or unreadable. Restore it from a copy.")

    # Clusters

    @property
    def is_submitted(self) -> bool:
        """Whether the latest attempt went to Slurm or Ray."""
        return self.read_slurm() is not None or self.read_ray() is not None

    def remote_path(self) -> Path | None:
        """Return the run's path on its Ray cluster if this folder is a copy, or else None."""
        ray_job = self.read_ray()
        if ray_job is None or ray_job.mounted:
            return None
        return Path(ray_job.folder)

    def forget_cluster(self) -> None:
        """Delete the run's Slurm and Ray records, so that it counts as a local run again."""
        self.remove(SlurmJob)
        self.remove(RayJob)

    def shows(self, mark: str) -> bool:
        """Return whether a file named `mark`* appears in `.workers/` within a short wait.

        Another node has just made the file, and network file systems lag.
        """
        deadline = time.monotonic() + SECONDS_TO_APPEAR
        while not any(self.workers.glob(f"{mark}*")):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.2)
        return True

    # Locks

    @contextmanager
    def owned(self, wait: float = 2) -> Iterator[None]:
        """Lock the run so that only this process writes its status, and keep a heartbeat.

        Raise `Refused` if another process still holds the lock after `wait` seconds.
        """
        ended = threading.Event()
        heartbeat = threading.Thread(target=self._beat_until, args=(ended,), daemon=True)
        with self._lock(WRITER_LOCK, wait):
            self._status = self.read_status()
            heartbeat.start()
            try:
                yield
            finally:
                ended.set()
                heartbeat.join()

    @contextmanager
    def launching(self, *, queued: bool = True) -> Iterator[Status]:
        """Hold the launcher's lock, and reset the run for workers that are about to start.

        Old stop requests and workers' files are deleted and, if `queued`, the run is marked as
        queued. Yield the earlier status, which the caller restores if the launch is refused.
        """
        with self._lock(LAUNCHER_LOCK):
            with self.owned():
                earlier_status = self._status.model_copy()
                self.forget_stop_requests()
                self.forget_workers()
                if queued:
                    self.queue()
            yield earlier_status

    def is_being_launched(self) -> bool:
        return bool(is_locked(self.path / LAUNCHER_LOCK))

    def require_idle(self) -> None:
        """Refuses a run that another process is training or launching."""
        with self._lock(LAUNCHER_LOCK), self._lock(WRITER_LOCK):
            pass

    def forget_workers(self) -> None:
        """Delete the heartbeat and error files of the last attempt's workers."""
        shutil.rmtree(self.workers, ignore_errors=True)

    @contextmanager
    def _lock(self, name: str, wait: float = 2) -> Iterator[None]:
        lock = FileLock(self.path / name, timeout=wait)
        try:
            lock.acquire()
        except Timeout:
            raise Refused(
                f"The run {self.path.name} is being trained by another process. "
                f"Stop that first, with `tunewell cancel {shell_word(self.path)}`."
            ) from None
        except OSError as error:
            raise Refused(
                f"{self.path} can't be written: {error.strerror}. Copy it elsewhere."
            ) from None
        try:
            yield
        finally:
            lock.release()

    # The status

    def status(self) -> Status:
        """Return the status, changed to `interrupted` if an active run's process is gone."""
        status = self.read_status()
        if not status.is_active or self._is_alive(status):
            return status
        status = self.read_status()  # it may have just ended
        if status.is_active:
            return status.replace(state="interrupted", reason="Its process ended unexpectedly.")
        return status

    def set_status(self, **changes: Any) -> None:
        """Changes some fields of `Status`, and writes it with a fresh heartbeat."""
        with self._writing_status:
            for name, value in changes.items():
                setattr(self._status, name, value)
            self._status.heartbeat = time.time()
            self.save(self._status)

    def queue(self) -> None:
        """Mark the run as waiting to start, and record where in the log this attempt begins."""
        self.set_status(
            state="queued", reason=None, host=socket.gethostname(), log_start=self.log_size()
        )

    def start_attempt(self, steps: int) -> None:
        """Marks the run as running in this process, towards `steps` steps in all."""
        if self._status.state != "queued":  # else the attempt's log began when it was queued
            self._status.log_start = self.log_size()
        self.set_status(
            state="running",
            reason=None,
            attempt=self._status.attempt + 1,
            steps=steps,
            host=socket.gethostname(),
            pid=os.getpid(),
        )

    def _is_alive(self, status: Status) -> bool:
        """Return whether the run's process lives, by its locks or, remotely, its heartbeat."""
        if status.host == socket.gethostname():
            held = [is_locked(self.path / name) for name in (WRITER_LOCK, LAUNCHER_LOCK)]
            if None not in held:
                return any(held)
        return time.time() - status.heartbeat < SILENCE_SECONDS

    def _beat_until(self, ended: threading.Event) -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            if self._status.is_active:
                with suppress(OSError):  # a full disk is reported by the next save
                    self.set_status()

    # Requests to stop

    def request_stop(self, kind: str) -> None:
        """Asks the run's workers to stop, wherever they are. `kind` is one of `STOPS`."""
        (self.path / f".{kind}").touch()

    def stop_request(self) -> str | None:
        """Return "cancel", "requeue" or "interrupt", the first that is requested, or None."""
        for kind in STOPS:
            if (self.path / f".{kind}").exists():
                return kind
        return None

    def forget_stop_requests(self) -> None:
        for kind in STOPS:
            (self.path / f".{kind}").unlink(missing_ok=True)

    # The log and the metrics

    def log_size(self) -> int:
        return self.log.stat().st_size if self.log.exists() else 0

    def log_since(self, start: int) -> str:
        """Returns the log from byte `start` on, but no more than its last mebibyte."""
        with suppress(FileNotFoundError), self.log.open("rb") as file:
            file.seek(max(start, self.log_size() - 2**20))
            return file.read().decode(errors="replace")
        return ""

    def add_metrics(self, line: dict[str, Any]) -> None:
        """Appends a line to metrics.jsonl. Its step reaches the status with the next heartbeat."""
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite(line)) + "\n")
        self._status.step = line["step"]

    def metrics(self) -> list[dict[str, Any]]:
        """Return the lines of metrics.jsonl: one for each step and each evaluation."""
        lines = []
        with suppress(FileNotFoundError), self.metrics_file.open(encoding="utf-8") as file:
            for line in file:
                with suppress(ValueError):  # a last line that is still being written, or was cut
                    lines.append(json.loads(line))
        return lines

    def last_logged_step(self) -> int:
        """Returns the step of the last whole line of metrics.jsonl, or 0. It reads only the end."""
        with suppress(OSError), self.metrics_file.open("rb") as file:
            file.seek(max(0, self.metrics_file.stat().st_size - 2**16))
            for line in reversed(file.readlines()):
                with suppress(ValueError, KeyError, TypeError):  # a line that was cut
                    return int(json.loads(line)["step"])
        return 0

    def rewind_metrics(self, step: int) -> None:
        """Drop the lines of metrics.jsonl after `step`, which a resumed run writes again."""
        kept = [json.dumps(line) + "\n" for line in self.metrics() if line["step"] <= step]
        write_text(self.metrics_file, "".join(kept))
        self._status.step = step


def saved_steps(checkpoints: Path) -> list[int]:
    """Returns the steps that have a checkpoint in this folder, newest first."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in checkpoints.glob("step-*"))
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def is_run(path: Path) -> bool:
    return (path / "status.json").is_file()


def runs_in(output: Path) -> list[Path]:
    """Returns the run folders in `output`, by name."""
    visible = (path for path in output.glob("*") if not path.name.startswith("."))
    return sorted(path for path in visible if is_run(path))


def opened(path: Path) -> RunFolder:
    """Open a run that may be untrusted. Raise `Refused` if it holds a symbolic link."""
    stored.require_no_links(path)
    return RunFolder(path)


def look_up(run: str | Path, output: Path) -> RunFolder | None:
    """Open a run by its path, or else by its name in `output`. Return None if there is none.

    Every command finds its run by this rule. An existing path that starts with a dot, such as
    ./NAME, is never looked up in `output`, even if it is not a run.
    """
    if is_run(Path(run)):
        return opened(Path(run).absolute())
    is_explicit = str(run).startswith(".") and Path(run).exists()
    if is_run(output / run) and not is_explicit:
        return opened((output / run).absolute())
    return None


def find(run: str | Path, output: Path) -> RunFolder:
    """Open a run by its path or by its name in `output`. Raise `Refused` if there is none."""
    folder = look_up(run, output)
    if folder:
        return folder
    if Path(run).exists():
        raise Refused(f"{run} is not a run's folder: it has no status.json. See `tunewell list`.")
    hint = nearest(str(run), (path.name for path in runs_in(output)))
    raise Refused(
        f"There is no run {run} here or in {output}.{hint} See `tunewell list`, or give --output."
    )


def require_free(output: Path, name: str | None) -> None:
    """Refuses a name that is in use, or an output folder that can't be written."""
    if name and (output / name).exists():
        raise _in_use(output / name)
    existing = next(path for path in (output, *output.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise Refused(f"output: {existing} is not a folder that can be written. Set output=FOLDER.")


def _in_use(path: Path) -> Refused:
    if is_run(path):
        fix = f"Go on with `tunewell resume {shell_word(path)}`, or choose another name=NAME."
    else:
        fix = "Choose another name=NAME."
    return Refused(f"The name {path.name} is in use in {path.parent}. {fix}")


def free_places(output: Path, name: str | None, model: str) -> Iterator[Path]:
    """Yield unused paths for a new run: `name` if given, or else MODEL-1, MODEL-2 and so on."""
    candidates: Iterable[str]
    if name:
        candidates = [name]
    else:
        stem = re.sub(r"[^\w.-]+", "-", Path(model).name).strip(".-")[:60].lower() or "run"
        candidates = (f"{stem}-{number}" for number in itertools.count(1))
    for candidate in candidates:
        if not os.path.lexists(output / candidate):
            yield output / candidate


def create(
    output: Path, name: str | None, model: str, fill: Callable[[RunFolder], None]
) -> RunFolder:
    """Makes a new run, which appears under its name complete or not at all.

    Args:
        output: The folder that holds the runs.
        name: The run's name, or None for a numbered one after `model`.
        model: The job's model.
        fill: Writes the run's first files into a hidden folder, which is then renamed.
    """
    try:
        output.mkdir(parents=True, exist_ok=True)
        for path in free_places(output, name, model):
            with tempfile.TemporaryDirectory(prefix=".new-", dir=output) as hidden:
                temporary = RunFolder(Path(hidden, path.name))
                temporary.path.mkdir()
                temporary.set_status(state="queued", attempt=0, step=0, created=time.time())
                fill(temporary)
                try:
                    return RunFolder(temporary.path.rename(path))
                except OSError:
                    if not path.exists():  # else another job has just taken the name
                        raise
    except OSError as error:
        raise Refused(
            f"The run can't be created in {output}: {error.strerror}. Set output or name."
        ) from None
    raise _in_use(output / str(name))


@contextmanager
def removed_if_refused(folder: RunFolder) -> Iterator[None]:
    """Deletes a new run if the block raises `Refused`, so that a refusal leaves nothing behind."""
    try:
        yield
    except Refused:
        remove_folder(folder.path)
        raise
