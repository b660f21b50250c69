"""Builds the device for this torch, and becomes a Python whose `sitecustomize` loads it."""

import argparse
import hashlib
import os
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path

from simcuda import CARDS

HERE = Path(__file__).absolute().parent
TORCH = "2.13.0+cpu"  # the device uses torch's C++ internals


def build():
    if metadata.version("torch") != TORCH:
        sys.exit(f"The simulated GPU needs torch {TORCH}, which quickstart.py installs.")
    torch, source = Path(util.find_spec("torch").origin).parent, HERE / "device.cpp"
    digest = hashlib.sha256(source.read_bytes() + bytes(torch)).hexdigest()[:16]
    library = HERE.parents[1] / "build" / f"simcuda-{digest}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-DUSE_DISTRIBUTED", f"-I{torch}/include"]
        links = [f"-L{torch}/lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{torch}/lib"]
        subprocess.run(["g++", *flags, source, *links, "-o", partial], check=True)
        partial.replace(library)
    return library


parser = argparse.ArgumentParser("python -m simcuda")
parser.add_argument("--gpu", choices=CARDS, default="H100")
parser.add_argument("--count", type=int, default=1)
parser.add_argument("--interpret", action="store_true", help="run Triton's kernels themselves")
parser.add_argument("arguments", nargs="+", help="Python's")
options = parser.parse_args()
os.environ |= {
    "SIMCUDA_LIBRARY": str(build()),
    "SIMCUDA_GPU": options.gpu,
    "SIMCUDA_COUNT": str(options.count),
    "TRITON_INTERPRET": str(int(options.interpret)),
    "TORCHDYNAMO_DISABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": os.pathsep.join([str(HERE / "site"), str(HERE.parent)]),
}
os.execv(sys.executable, [sys.executable, *options.arguments])
