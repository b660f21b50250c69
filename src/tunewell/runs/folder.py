"""One run's folder: finding it, creating it, owning it, and its small files."""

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
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tunewell.console import shell_word
from tunewell.errors import Refused, nearest
from tunewell.files import read_json, remove_folder, write_json, write_text

FORMAT = 1
GOING = ("queued", "running")
STOPS = ("cancel", "requeue", "interrupt")
SECONDS_TO_APPEAR = 15
HEARTBEAT_SECONDS = 5
SILENCE_SECONDS = 120  # after which a run on another host counts as dead


def finite(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()
    }


def is_locked(file: Path) -> bool | None:
    """None in a folder that we may only read."""
    try:
        with FileLock(file, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:
        return None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.job = path / "job.yaml"
        self.model = path / "model"
        self.checkpoints = path / "checkpoints"
        self.log = path / "log.txt"
        self.report = path / "report.html"
        self.workers = path / ".workers"
        self._metrics = path / "metrics.jsonl"
        self._status: dict[str, Any] = {}
        self._writing = threading.Lock()

    def read(self, name: str) -> dict[str, Any]:
        """One of the JSON files, or nothing if it has not been written."""
        file = self.path / f"{name}.json"
        try:
            content = read_json(file)
            newer = content["format"] > FORMAT
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, KeyError, TypeError):
            raise Refused(f"{file} is damaged or unreadable. Restore it from a copy.") from None
        if newer:
            raise Refused(f"{file} was written by a newer tunewell. Upgrade to open it.")
        return dict(content)

    def write(self, name: str, content: dict[str, Any]) -> None:
        write_json(self.path / f"{name}.json", {"format": FORMAT} | finite(content))

    def elsewhere(self) -> Path | None:
        """The run's folder on its cluster, if this one only mirrors it."""
        record = self.read("ray")
        return None if record.get("mounted", True) else Path(record["folder"])

    def forget_cluster(self) -> None:
        for name in ("slurm.json", "ray.json"):
            (self.path / name).unlink(missing_ok=True)

    def is_being_launched(self) -> bool:
        return bool(is_locked(self.path / ".launcher"))

    def status(self) -> dict[str, Any]:
        """Never says `running` for a run whose process is gone."""
        status = self.read("status")
        if status["state"] in GOING and not self._is_alive(status):
            status = self.read("status")  # it may have just ended
            if status["state"] in GOING:
                status |= {"state": "interrupted", "reason": "Its process ended without a word."}
        return status

    def _is_alive(self, status: dict[str, Any]) -> bool:
        if status.get("host") == socket.gethostname():
            held = [is_locked(self.path / name) for name in (".lock", ".launcher")]
            if None not in held:
                return any(held)
        return bool(time.time() - status["heartbeat"] < SILENCE_SECONDS)

    @contextmanager
    def _locked(self, name: str, wait: float = 2) -> Iterator[None]:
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

    def require_idle(self) -> None:
        """Refuses a run that another process is training or launching."""
        with self._locked(".launcher"), self._locked(".lock"):
            pass

    @contextmanager
    def launching(self, *, queued: bool = True) -> Iterator[dict[str, Any]]:
        """Queues the run for workers that this process starts. Yields the status until then."""
        with self._locked(".launcher"):
            with self.owned():
                earlier = dict(self._status)
                self.forget_stop_requests()
                shutil.rmtree(self.workers, ignore_errors=True)
                if queued:
                    self.queue()
            yield earlier

    def queue(self) -> None:
        self._status.pop("reason", None)
        self.set_status(state="queued", host=socket.gethostname(), log_start=self.log_size())

    def log_size(self) -> int:
        return self.log.stat().st_size if self.log.exists() else 0

    def log_since(self, start: int) -> str:
        """The last mebibyte at most."""
        with suppress(FileNotFoundError), self.log.open("rb") as file:
            file.seek(max(start, self.log_size() - 2**20))
            return file.read().decode(errors="replace")
        return ""

    def shows(self, mark: str) -> bool:
        """Whether a file that another node has just made is here. Network file systems lag."""
        deadline = time.monotonic() + SECONDS_TO_APPEAR
        while not any(self.workers.glob(f"{mark}*")):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.2)
        return True

    @contextmanager
    def owned(self, wait: float = 2) -> Iterator[None]:
        """Makes this process the run's only writer, and keeps its heartbeat going."""
        ended = threading.Event()

        def beat() -> None:
            while not ended.wait(HEARTBEAT_SECONDS):
                with suppress(OSError):  # a full disk is reported by the next save
                    if self._status.get("state") in GOING:
                        self.set_status()

        heart = threading.Thread(target=beat, daemon=True)
        with self._locked(".lock", wait):
            self._status = self.read("status")
            heart.start()
            try:
                yield
            finally:
                ended.set()
                heart.join()

    def start_attempt(self, steps: int) -> None:
        self._status.pop("reason", None)
        attempt = self._status["attempt"] + 1
        if self._status["state"] != "queued":  # else the attempt's log began when it was queued
            self._status["log_start"] = self.log_size()
        self.set_status(
            state="running",
            attempt=attempt,
            steps=steps,
            host=socket.gethostname(),
            pid=os.getpid(),
        )

    def set_status(self, **changes: Any) -> None:
        with self._writing:
            self._status |= changes | {"heartbeat": time.time()}
            self.write("status", self._status)

    def request_stop(self, kind: str) -> None:
        """Reaches the run's workers wherever they are. `kind` is one of `STOPS`."""
        (self.path / f".{kind}").touch()

    def stop_request(self) -> str | None:
        return next((kind for kind in STOPS if (self.path / f".{kind}").exists()), None)

    def forget_stop_requests(self) -> None:
        for kind in STOPS:
            (self.path / f".{kind}").unlink(missing_ok=True)

    def add_metrics(self, line: dict[str, Any]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite(line)) + "\n")
        self._status["step"] = line["step"]

    def metrics(self) -> list[dict[str, Any]]:
        lines = []
        with suppress(FileNotFoundError), self._metrics.open(encoding="utf-8") as file:
            for line in file:
                with suppress(ValueError):  # a last line that is still being written, or was cut
                    lines.append(json.loads(line))
        return lines

    def rewind_metrics(self, step: int) -> None:
        """Drops what a resumed run will do again."""
        kept = [json.dumps(line) + "\n" for line in self.metrics() if line["step"] <= step]
        write_text(self._metrics, "".join(kept))
        self._status["step"] = step


def saved_steps(checkpoints: Path) -> list[int]:
    """Newest first."""
    found = (re.fullmatch(r"step-(\d+)", path.name) for path in checkpoints.glob("step-*"))
    return sorted((int(name[1]) for name in found if name), reverse=True)


def is_run(path: Path) -> bool:
    return (path / "status.json").is_file()


def runs_in(output: Path) -> list[Path]:
    return sorted(p for p in output.glob("*") if is_run(p) and not p.name.startswith("."))


def find(run: str | Path, output: Path) -> RunFolder:
    for path in (Path(run), output / run):
        if is_run(path):
            return RunFolder(path.absolute())
    if Path(run).exists():
        raise Refused(f"{run} is not a run's folder: it has no status.json. See `tunewell list`.")
    hint = nearest(str(run), (path.name for path in runs_in(output)))
    raise Refused(
        f"There is no run {run} here or in {output}.{hint} See `tunewell list`, or give --output."
    )


def require_free(output: Path, name: str | None) -> None:
    if name and (output / name).exists():
        raise _in_use(output / name)
    existing = next(path for path in (output, *output.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise Refused(f"output: {existing} is not a folder that can be written. Set output=FOLDER.")


def _in_use(path: Path) -> Refused:
    again = (
        f"Go on with `tunewell resume {shell_word(path)}`, or choose" if is_run(path) else "Choose"
    )
    return Refused(f"The name {path.name} is in use in {path.parent}. {again} another name=NAME.")


def free_places(output: Path, name: str | None, model: str) -> Iterator[Path]:
    """Without a name, a run takes the model's and the first free number."""
    stem = re.sub(r"[^\w.-]+", "-", Path(model).name).strip(".-")[:60].lower() or "run"
    names = [name] if name else (f"{stem}-{number}" for number in itertools.count(1))
    return (output / each for each in names if not os.path.lexists(output / each))


def create(
    output: Path, name: str | None, model: str, fill: Callable[[RunFolder], None]
) -> RunFolder:
    """Fills a hidden folder, which then takes the run's name at once or not at all."""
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
    try:
        yield
    except Refused:
        remove_folder(folder.path)
        raise
