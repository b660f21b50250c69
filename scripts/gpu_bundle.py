"""Collects the wheels that gpu_check.py needs where there is no network: gpu_bundle.py FOLDER

They are at this environment's versions, for x86-64 Linux with Python 3.12, and add to an image
that has torch 2.11 for CUDA 13.0, Triton, pytest and the usual scientific libraries.
"""

import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

MAX_MIB = 60
# Each with those of its dependencies that the image lacks, or has too old.
WHEELS = (
    "pydantic pydantic-core annotated-types typing-inspection",
    "transformers huggingface-hub httpx2 httpcore2 truststore",
    "peft",
    "trl datasets dill multiprocess",
    "liger-kernel",
    "bitsandbytes",
    "hjson",  # for DeepSpeed
    "chardet openpyxl et-xmlfile",
)
PLATFORMS = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_24", "_2_17", "2014")]
BITSANDBYTES_LIBRARIES = ("libbitsandbytes_cpu.so", "libbitsandbytes_cuda130.so")


def pip(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, words)], check=True)


def pin(name: str) -> str:
    """Returns a requirement for the version that is installed here."""
    return f"{name}=={metadata.version(name)}"


def drop_other_libraries(wheel: Path) -> None:
    """Slims bitsandbytes' wheel, which has a library for each version of CUDA and ROCm."""
    slim = wheel.with_suffix(".slim")
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(slim, "w") as target:
        for entry in source.infolist():
            name = Path(entry.filename).name
            if not name.endswith(".so") or name in BITSANDBYTES_LIBRARIES:
                target.writestr(entry, source.read(entry))
    slim.replace(wheel)


def main(folder: Path) -> None:
    if any(folder.glob("*.whl")):
        sys.exit(f"{folder} holds wheels already, and two versions of one can't be installed.")
    target = "--only-binary=:all:", "--python-version=3.12", *PLATFORMS
    requirements = [pin(name) for group in WHEELS for name in group.split()]
    pip("download", "--no-deps", *target, "--dest", folder, *requirements)
    pip("wheel", "--no-deps", "--wheel-dir", folder, pin("deepspeed"))  # it publishes no wheel
    drop_other_libraries(next(folder.glob("bitsandbytes-*.whl")))
    size = sum(wheel.stat().st_size for wheel in folder.glob("*.whl")) / 2**20
    print(f"{folder}: {size:.1f} MiB")
    if size >= MAX_MIB:
        sys.exit(f"That is beyond {MAX_MIB} MiB.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
