"""The ways in which a command ends without success, and the wording they share."""

import difflib
import shlex
import sys
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import Any

# The requirements of each extra, as in pyproject.toml. A checkout that was never installed has no
# metadata to read it from.
EXTRAS = {
    "cuda": "liger-kernel>=0.8.7,<0.9",
    "datasets": "datasets>=5.1",
    "deepspeed": "deepspeed>=0.20.2",
    "gguf": "gguf>=0.19",
    "images": "pillow>=11.3",
    "kubernetes": "kubernetes>=31",
    "mlflow": "mlflow>=3.18.2",
    "onnx": "onnx>=1.24 onnxruntime>=1.32 onnxscript>=0.7.2",
    "qlora": "bitsandbytes>=0.50",
    "ray": "ray[default]>=2.61,<2.62",
    "serve": "fastapi>=0.169.1 jsonschema>=4.26 uvicorn>=0.58",
    "sweep": "optuna>=5.1",
    "tensorboard": "tensorboard>=2.20",
    "wandb": "wandb>=0.32",
    "xla": "torch-xla>=2.9",
}
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "resource_exhausted", "bad_alloc",
                  "alloc_failed", "could not create a primitive")  # fmt: skip


class Refused(Exception):
    """The job or its data was refused. The message gives the cause and the fix."""


class Failed(Exception):
    """The run started and then failed. Its folder holds the log and the checkpoints."""


class GateFailed(Exception):
    """`eval` or `compare` has finished, and its gate has failed. `result` holds its result."""

    def __init__(self, message: str, result: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.result = result or {}


class BadReward(Failed):
    """A reward has failed. The run that catches it adds what was saved, and how to go on."""


class Diverged(Exception):
    """The loss is no longer finite. The run that catches it says what was saved, and fails."""


class OutOfMemory(Exception):
    """Memory ran out where a step can't be repeated. An attempt that needs less may follow."""


class Interrupted(KeyboardInterrupt):
    """The run was told to stop, and `resume` continues it."""


class StepAbandoned(BaseException):
    """A stop was asked for while a reward was at work, and the reward didn't finish in time."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error means that memory ran out, on any device.

    Few libraries have an exception class for that, so this also reads the message.
    """
    if isinstance(error, MemoryError):
        return True
    if not isinstance(error, RuntimeError | ValueError):
        return False
    message = str(error).lower().replace("a primitive descriptor", "")  # oneDNN's wrong shapes
    return any(phrase in message for phrase in _OUT_OF_MEMORY)


def require_extra(name: str, user: str, library: str | None = None) -> None:
    """Refuses the job unless an extra is installed, with the command that installs it.

    Args:
        name: The extra.
        user: What needs it, as the subject of a sentence.
        library: The module that it brings, if that has another name.

    Example:
        require_extra("qlora", "lora.quantize", "bitsandbytes")
    """
    # A folder of that name, such as wandb/, counts as a package without an origin.
    if not getattr(find_spec(library or name), "origin", None):
        raise Refused(f"{user} needs the {name} extra: `{install_command(EXTRAS[name])}`.")


def install_command(requirement: str) -> str:
    """Returns a shell command that installs a requirement for the Python that is running.

    It doesn't name tunewell, which is not on PyPI, and whose source may be gone.
    """
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *requirement.split()])
    # uv makes its environments without pip.
    return shlex.join(["uv", "pip", "install", *requirement.split(), "--python", sys.executable])


def nearest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known word closest to a mistyped one, if any is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def quoted(value: object) -> str:
    """Return the `repr` of a user's value, shortened to fit into a message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:56]}...{text[-1]}"


def listed(values: Iterable[object], limit: int = 12) -> str:
    """Quote and join up to `limit` values for a message, and say how many more there are."""
    texts = [quoted(value) for value in values]
    shown = ", ".join(texts[:limit])
    if len(texts) > limit:
        return f"{shown} and {len(texts) - limit:,} more"
    return shown


def in_words(names: Sequence[str], conjunction: str) -> str:
    """Joins names as a sentence does: "a, b or c"."""
    *others, last = names
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def plural(count: int, noun: str) -> str:
    """Writes a count with its noun, as in "1 row" and "2,000 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or its class name if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
