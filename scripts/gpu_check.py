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
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).absolute().parents[1]
MAX_SECONDS = 590
DESCRIBE = """
import platform, torch
from importlib import metadata
gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(f"{len(gpus)} x {gpus[0]}" if gpus else "No GPU")
versions = [f"Python {platform.python_version()}"]
for name in "torch triton transformers peft trl liger-kernel bitsandbytes deepspeed".split():
    try:
        versions.append(f"{name} {metadata.version(name)}")
    except metadata.PackageNotFoundError:
        versions.append(f"no {name}")
print(", ".join(versions))
"""


@dataclass
class Result:
    succeeded: bool
    lines: list[str]  # of standard output
    duration: str  # in words


@dataclass
class Section:
    """A part of the report."""

    succeeded: bool
    title: str
    lines: list[str]


def run_python(arguments: list[str], env: dict[str, str], log: Path) -> Result:
    """Runs Python for at most `MAX_SECONDS`, and appends all of its output to the log."""
    started = time.monotonic()
    with tempfile.TemporaryFile("w+") as output, log.open("a") as errors:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=env,
            stdout=output,
            stderr=errors,
            start_new_session=True,  # so that its workers can be stopped with it
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(MAX_SECONDS)
        finally:
            timed_out = process.poll() is None
            if timed_out:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        output.seek(0)
        printed = output.read()
        errors.write(printed)
    duration = f"{time.monotonic() - started:.0f} s"
    if timed_out:
        duration = f"stopped after {duration}"
    return Result(process.returncode == 0, printed.splitlines(), duration)


def install_bundle(bundle: Path, site: str) -> None:
    install = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", site]
    subprocess.run([sys.executable, *install, *bundle.glob("*.whl")], check=True)


def make_env(site: str) -> dict[str, str]:
    """Returns an offline environment that imports this checkout, and the packages in `site`."""
    paths = [str(ROOT / "src"), site]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    offline = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    env = os.environ | offline | {"PYTHONPATH": os.pathsep.join(paths)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    return env


def run_tests(env: dict[str, str], log: Path) -> Section:
    pytest = ["-m", "pytest", "-q", "-m", "gpu", "tests/gpu", "-p", "no:cacheprovider"]
    # A process for each file, since the engines' tests share one launch of their workers.
    processes = ["--dist=loadfile", f"--numprocesses={min(7, os.cpu_count() or 1)}"]
    result = run_python([*pytest, *processes, "--tb=short"], env, log)
    totals = result.lines[-1:]
    failures = [f"- {line}" for line in result.lines if line.startswith(("FAILED", "ERROR"))]
    return Section(result.succeeded, f"Tests ({result.duration})", totals + failures[:20])


def run_benchmark(gpus: str, env: dict[str, str], log: Path) -> Section:
    title, arguments = "Benchmark", ["benchmarks/gpu.py"]
    if gpus == "No GPU" or "simulated" in gpus:
        title = "A rehearsal of the benchmark, which measures no GPU"
        arguments.append("--tiny")
    result = run_python(arguments, env, log)
    return Section(result.succeeded, f"{title} ({result.duration})", result.lines)


def format_report(gpus: str, versions: str, sections: list[Section]) -> str:
    lines = [f"# tunewell: {gpus}", "", versions]
    for section in sections:
        lines += ["", f"## {section.title}", "", *section.lines]
    return "\n".join(lines) + "\n"


def main() -> bool:
    """Returns whether everything succeeded."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", type=Path, help="a folder of wheels from gpu_bundle.py")
    parser.add_argument("--only", choices=("tests", "benchmark"))
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    options = parser.parse_args()
    log = options.report.with_suffix(".log")
    log.write_text("")
    sections = []
    with tempfile.TemporaryDirectory() as site:
        if options.bundle:
            install_bundle(options.bundle, site)
        env = make_env(site)
        description = run_python(["-c", DESCRIBE], env, log)
        if not description.succeeded:
            sys.exit(f"torch does not start. See {log}.")
        gpus, versions = description.lines[:2]
        if options.only != "benchmark":
            sections.append(run_tests(env, log))
            # Written now too, in case the benchmark is cut short.
            options.report.write_text(format_report(gpus, versions, sections))
        if options.only != "tests":
            sections.append(run_benchmark(gpus, env, log))
    report = format_report(gpus, versions, sections)
    options.report.write_text(report)
    print(f"{report}\nThis is {options.report}, and the whole output is in {log}.")
    return all(section.succeeded for section in sections)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
