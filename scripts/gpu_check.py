"""For anyone with an NVIDIA GPU: runs the GPU tests, then the benchmark, and writes a short report.

Each half stops within ten minutes, and downloads nothing. Without a GPU, the tests are skipped and
the benchmark is rehearsed at a tiny size.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).absolute().parents[1]
SECONDS = 590
DESCRIBE = """
import platform, torch
from importlib import metadata
gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(f"{len(gpus)} x {gpus[0]}" if gpus else "No GPU")
found = [f"Python {platform.python_version()}"]
for name in "torch triton transformers peft trl liger-kernel bitsandbytes deepspeed".split():
    try:
        found.append(f"{name} {metadata.version(name)}")
    except metadata.PackageNotFoundError:
        found.append(f"no {name}")
print(", ".join(found))
"""


def run(words: list[str], env: dict[str, str], log: Path) -> tuple[bool, list[str], str]:
    """Whether Python succeeded with those words, what it printed, and how long it took."""
    started = time.monotonic()
    with tempfile.TemporaryFile("w+") as output, log.open("a") as errors:
        process = subprocess.Popen(
            [sys.executable, *words], cwd=ROOT, env=env, stdout=output, stderr=errors,
            start_new_session=True,
        )  # fmt: skip
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS)
        finally:
            late = process.poll() is None
            if late:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        output.seek(0)
        printed = output.read()
        errors.write(printed)
    took = f"{'stopped after ' * late}{time.monotonic() - started:.0f} s"
    return process.returncode == 0, printed.splitlines(), took


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", type=Path, help="a folder of wheels from gpu_bundle.py")
    parser.add_argument("--only", choices=("tests", "benchmark"))
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    options = parser.parse_args()
    log = options.report.with_suffix(".log")
    log.write_text("")
    with tempfile.TemporaryDirectory() as site:
        if options.bundle:
            install = "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", site
            subprocess.run([sys.executable, *install, *options.bundle.glob("*.whl")], check=True)
        paths = [str(ROOT / "src"), site, *filter(None, [os.environ.get("PYTHONPATH")])]
        offline = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
        env = os.environ | offline | {"PYTHONPATH": os.pathsep.join(paths)}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        passed, about, _ = run(["-c", DESCRIBE], env, log)
        if not passed:
            sys.exit(f"torch does not start. See {log}.")
        report = [f"# tunewell: {about[0]}", "", about[1]]

        if options.only != "benchmark":
            # A process for each file, since the engines' tests share one launch of their workers.
            tests = ["-m", "pytest", "-q", "-m", "gpu", "tests/gpu", "-p", "no:cacheprovider"]
            processes = ["--dist=loadfile", f"--numprocesses={min(7, os.cpu_count() or 1)}"]
            passed, lines, took = run([*tests, *processes, "--tb=short"], env, log)
            failures = [f"- {line}" for line in lines if line.startswith(("FAILED", "ERROR"))]
            report += ["", f"## Tests ({took})", "", *lines[-1:], *failures[:20]]
            options.report.write_text("\n".join([*report, ""]))
        if options.only != "tests":
            is_real = about[0] != "No GPU" and "simulated" not in about[0]
            whole, lines, took = run(["benchmarks/gpu.py", *["--tiny"] * (not is_real)], env, log)
            title = (
                "Benchmark" if is_real else "A rehearsal of the benchmark, which measures no GPU"
            )
            report += ["", f"## {title} ({took})", "", *lines]
            passed &= whole
    options.report.write_text("\n".join([*report, ""]))
    print(*report, "", f"This is {options.report}, and the whole output is in {log}.", sep="\n")
    return passed


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
