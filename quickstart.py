"""Sets up .venv in this checkout, then trains the example or runs the checks. Needs no root.

python quickstart.py            train examples/tickets and show its predictions
python quickstart.py test ...   run the quick tests; further words go to pytest
python quickstart.py lint       run ruff, import-linter and mypy
python quickstart.py lock ...   update requirements-dev.txt; further words go to `uv pip compile`
"""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin" / "python")
LOCK_FILE = ROOT / "requirements-dev.txt"
# The extras that this script and .ci/run install into .venv.
LOCKED_EXTRAS = "cuda deepspeed dev gguf kubernetes mlflow onnx ray serve tensorboard wandb"
LINTERS = ("ruff check .", "ruff format --check .", "lint-imports", "mypy")


def succeeds(*words: str, quiet: bool = False) -> bool:
    """Run the environment's Python with these arguments, and return whether it succeeded."""
    return subprocess.run([PYTHON, *words], cwd=ROOT, capture_output=quiet).returncode == 0


def install(*requirements: str, quiet: bool = False) -> bool:
    """Install packages at the lock file's versions, and return whether that succeeded."""
    options = ("--quiet", "--no-compile", "--constraint", LOCK_FILE.name)
    return succeeds("-m", "pip", "install", *options, *requirements, quiet=quiet)


def create_environment() -> None:
    if not (VENV / "bin" / "pip").exists():
        venv.create(VENV, with_pip=True, symlinks=True)


def has_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    if tool is None:
        return False
    return b"GPU 0" in subprocess.run([tool, "-L"], capture_output=True).stdout


def install_torch() -> None:
    """Install torch's CPU build on Linux without a GPU, which spares gigabytes of libraries."""
    if sys.platform != "linux" or has_gpu():
        return
    lines = LOCK_FILE.read_text().splitlines()
    torch = next(line.split()[0] for line in lines if line.startswith("torch=="))
    # First from wherever pip already looks, then from PyTorch's own index, which uv knows.
    if install(f"{torch}+cpu", quiet=True):
        return
    from_uv = ("-m", "uv", "pip", "install", "--python", PYTHON, "--torch-backend=cpu", torch)
    if install("uv") and succeeds(*from_uv):
        return
    print("No CPU build of torch could be had, so the default one follows.", file=sys.stderr)


def set_up(extra: str) -> None:
    """Install the project into .venv, unless that was done for the same requirements."""
    requirements = (ROOT / "pyproject.toml").read_bytes() + LOCK_FILE.read_bytes()
    project = hashlib.sha256(requirements).hexdigest()[:16]
    done = VENV / f"installed-{project}{extra}"
    if done.exists() or (VENV / f"installed-{project}[dev]").exists():
        return
    print("Installing into .venv; this happens once.", file=sys.stderr)
    create_environment()
    install_torch()
    if has_gpu():
        extra = "[cuda,dev]" if extra else "[cuda]"
    if not install("--editable", f".{extra}"):
        sys.exit("The installation failed; pip's message is above.")
    done.touch()


def run_example() -> bool:
    """Train on a CSV file alone, so that tunewell chooses the task and the model, and predict."""
    data = "data.train=examples/tickets/train.csv"
    print(f"$ tunewell train {data}", file=sys.stderr)
    train = [PYTHON, "-m", "tunewell", "train", data, "--json"]
    trained = subprocess.run(train, cwd=ROOT, stdout=subprocess.PIPE)
    if trained.returncode:
        return False
    run = json.loads(trained.stdout)["name"]
    print(f"\n$ tunewell predict {run} examples/tickets/new.csv --keep text", flush=True)
    return succeeds("-m", "tunewell", "predict", run, "examples/tickets/new.csv", "--keep", "text")


def run_linters() -> bool:
    """Run every linter, even after one has failed, and return whether all have passed."""
    statuses = []
    for command in LINTERS:
        print(f"$ {command}", flush=True)
        program, *words = command.split()
        statuses.append(subprocess.run([VENV / "bin" / program, *words], cwd=ROOT).returncode)
    return not any(statuses)


def update_lock_file(*options: str) -> bool:
    """Pin every package for all platforms. Existing pins stay unless `options` upgrade them."""
    create_environment()
    words = ["pip", "compile", "pyproject.toml", f"--output-file={LOCK_FILE.name}", "--quiet"]
    words += ["--universal", "--python-version=3.11", "--no-annotate"]
    words += ["--custom-compile-command=python quickstart.py lock"]
    words += [f"--extra={extra}" for extra in LOCKED_EXTRAS.split()]
    return install("uv") and succeeds("-m", "uv", *words, *options)


def main() -> None:
    if sys.version_info < (3, 11) or sys.platform == "win32":
        sys.exit("tunewell needs Python 3.11 or newer, on Linux or macOS (on Windows, use WSL).")
    if sys.platform == "darwin" and platform.machine() == "x86_64":
        sys.exit(
            "torch has no build for this Python. See examples/laptop/README.md for what to use."
        )
    # Installing skips the byte code, so without a cache each process would compile torch again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    command = sys.argv[1] if sys.argv[1:] else None
    options = sys.argv[2:]
    if command is None:
        set_up("")
        succeeded = run_example()
    elif command == "test":
        set_up("[dev]")
        succeeded = succeeds("-m", "pytest", "-n", "2", *options)
    elif command == "lint":
        set_up("[dev]")
        succeeded = run_linters()
    elif command == "lock":
        succeeded = update_lock_file(*options)
    else:
        sys.exit(__doc__)
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
