"""Sets up .venv in this checkout, then trains the example or runs the tests.

python quickstart.py            train examples/tickets and show its predictions
python quickstart.py test ...   run the quick tests; further words go to pytest
"""

import hashlib
import json
import platform
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin" / "python")
TORCH = "torch==2.13.0"


def succeeds(*words: str, quiet: bool = False) -> bool:
    """Runs the environment's Python with these arguments."""
    return subprocess.run([PYTHON, *words], cwd=ROOT, capture_output=quiet).returncode == 0


def install(*requirements: str, quiet: bool = False) -> bool:
    return succeeds("-m", "pip", "install", "--quiet", "--no-compile", *requirements, quiet=quiet)


def has_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    if tool is None:
        return False
    return b"GPU 0" in subprocess.run([tool, "-L"], capture_output=True).stdout


def install_torch() -> None:
    """Installs torch's CPU build on Linux without a GPU, which spares gigabytes of libraries."""
    if sys.platform != "linux" or has_gpu():
        return
    # First from wherever pip already looks, then from PyTorch's own index, which uv knows.
    if install(f"{TORCH}+cpu", quiet=True):
        return
    from_uv = ("-m", "uv", "pip", "install", "--python", PYTHON, "--torch-backend=cpu", TORCH)
    if install("uv") and succeeds(*from_uv):
        return
    print("No CPU build of torch could be had, so the default one follows.", file=sys.stderr)


def set_up(extra: str) -> None:
    """Installs the project into .venv, unless that was done for this pyproject.toml."""
    project = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()[:16]
    done = VENV / f"installed-{project}{extra}"
    if done.exists() or (VENV / f"installed-{project}[dev]").exists():
        return
    print("Installing into .venv; this happens once.", file=sys.stderr)
    if not (VENV / "bin" / "pip").exists():
        venv.create(VENV, with_pip=True, symlinks=True)
    if not succeeds("-m", "pip", "show", "torch", quiet=True):
        install_torch()
    if has_gpu():
        extra = "[cuda,dev]" if extra else "[cuda]"
    if not install("--editable", f".{extra}"):
        sys.exit("The installation failed; pip's message is above.")
    done.touch()


def run_example() -> bool:
    train = [PYTHON, "-m", "tunewell", "train", "examples/tickets/job.yaml", "--json"]
    trained = subprocess.run(train, cwd=ROOT, stdout=subprocess.PIPE)
    if trained.returncode:
        return False
    run = json.loads(trained.stdout)["name"]
    print(f"\n$ tunewell predict {run} examples/tickets/new.csv --keep text", flush=True)
    return succeeds("-m", "tunewell", "predict", run, "examples/tickets/new.csv", "--keep", "text")


def main() -> None:
    if sys.version_info < (3, 11) or sys.platform == "win32":
        sys.exit("tunewell needs Python 3.11 or newer, on Linux or macOS (on Windows, use WSL).")
    if sys.platform == "darwin" and platform.machine() == "x86_64":
        sys.exit(
            "torch has no build for this Python. See examples/laptop/README.md for what to use."
        )
    words = sys.argv[1:]
    if words and words[0] != "test":
        sys.exit(__doc__)
    if words:
        set_up("[dev]")
        succeeded = succeeds("-m", "pytest", "-n", "2", *words[1:])
    else:
        set_up("")
        succeeded = run_example()
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
