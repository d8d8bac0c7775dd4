"""The work behind `make gpu`: the CUDA tests, the benchmark, and the full-size tables, within a time limit.

It installs nothing and needs no network. All that it makes lies in one folder:

    results/    the tables
    stages/     trained models, scores and pieces of tables
    logs/       what each step printed
    archives/   tables.tar.gz (results/ and logs/) and stages-N.tar.gz, to carry home

The same command goes on where it stopped, and on another machine needs only archives/ for that.
"""

import argparse
import configparser
import os
import re
import signal
import subprocess
import sys
import tarfile
import time
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WINORDX = [sys.executable, "-c", "import sys; from winordx.cli import main; sys.exit(main())"]
ARCHIVE_BYTES = 15 * 2**20
STAGE_ARCHIVES = 3


def use_checkout(out: Path) -> None:
    """Make this checkout importable, here and in child processes, as if it were installed."""
    settings = configparser.ConfigParser()
    settings.read(ROOT / "settings.ini")
    required = [re.match(r"[\w-]+", entry)[0] for entry in settings["DEFAULT"]["requirements"].split()]
    missing = [name for name in [*required, "pytest"] if not any(distributions(name=name))]
    if missing:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Name another with PYTHON=, or put them on PYTHONPATH.")

    metadata = out / "site" / "winordx.dist-info" / "METADATA"  # where the package reads its version
    metadata.parent.mkdir(parents=True, exist_ok=True)
    metadata.write_text(f"Metadata-Version: 2.1\nName: winordx\nVersion: {settings['DEFAULT']['version']}\n")
    paths = [str(ROOT), str(out / "site")]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))


def unpack(out: Path) -> None:
    """Restore what an earlier run on another machine packed."""
    for path in sorted(out.glob("archives/*.tar.gz")):
        with tarfile.open(path) as archive:
            absent = [member for member in archive if not (out / member.name).exists()]
            archive.extractall(out, absent, filter="data")


def write_archive(out: Path, name: str, files: list[Path]) -> None:
    path = out / "archives" / f"{name}.tar.gz"
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path.with_suffix(".partial"), "w:gz", compresslevel=1) as archive:
        for file in files:
            archive.add(file, file.relative_to(out))
    path.with_suffix(".partial").replace(path)


def pack(out: Path) -> None:
    """Pack the tables, and the smallest stages: pieces of tables and trained models. Scores are too large to carry."""
    write_archive(out, "tables", sorted([*out.glob("results/*/*.csv"), *out.glob("logs/*.log")]))
    stages = sorted(out.glob("stages/*/*.wx"), key=lambda path: path.stat().st_size, reverse=True)
    for number in range(1, STAGE_ARCHIVES + 1):
        files = []
        room = ARCHIVE_BYTES
        while stages and stages[-1].stat().st_size <= room:
            files.append(stages.pop())
            room -= files[-1].stat().st_size
        if files:
            write_archive(out, f"stages-{number}", files)


def run_step(out: Path, name: str, command: list[str], deadline: float) -> str:
    """Run a command unless an earlier run finished it. Return "done", "failed" or "unfinished"."""
    logs = {state: out / "logs" / f"{name}-{state}.log" for state in ("done", "failed", "unfinished")}
    if logs["done"].exists():
        return "done"
    if time.time() >= deadline:
        return "unfinished"
    print(f"Running the {name}; see {logs['unfinished']}", flush=True)
    logs["failed"].unlink(missing_ok=True)
    logs["unfinished"].parent.mkdir(exist_ok=True)
    with logs["unfinished"].open("w") as log:
        process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
        try:
            state = "done" if process.wait(deadline - time.time()) == 0 else "failed"
        except subprocess.TimeoutExpired:
            return "unfinished"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its workers; a stage's file is whole or absent
                process.wait()
    print(logs["unfinished"].read_text(errors="replace")[-4000:], flush=True)
    logs["unfinished"].replace(logs[state])
    return state


def tables_to_do(out: Path, profile: str) -> list[str]:
    """The experiments that have no table yet, but for the benchmark's and those that download a model."""
    from winordx.paper.registry import EXPERIMENTS
    from winordx.paper.reproduce import TITLES

    stored = {path.stem for path in out.glob(f"results/{profile}/*.csv")}
    return [name for name, entry in EXPERIMENTS.items() if name not in {*stored, *TITLES} and not entry.downloads]


def run_steps(out: Path, profile: str, device: str, jobs: int, deadline: float) -> dict[str, str]:
    """Each step has its turn even if an earlier one failed, since time on a GPU is rare."""
    os.environ["WINORDX_TEST_DEVICE"] = device
    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "tests/test_cuda.py"]
    states = {"tests": run_step(out, "tests", tests, deadline)}

    common = ["--profile", profile, "--out", str(out / "results")]
    bench = [*WINORDX, "bench", "--quick", "--device", device, *common]
    states["benchmark"] = run_step(out, "benchmark", bench, deadline)

    if names := tables_to_do(out, profile):
        options = ["--only", ",".join(names), "--cache", str(out / "stages"), "--jobs", str(jobs)]
        states["experiments"] = run_step(out, "experiments", [*WINORDX, "reproduce", *common, *options], deadline)
    return states


def main() -> int:
    began = time.time()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--profile", choices=["paper", "quick"], default="paper", help="quick rehearses on the CPU")
    parser.add_argument("--minutes", type=float, default=30, help="stop work after so long; packing takes seconds more")
    parser.add_argument("--jobs", type=int, default=min(8, len(os.sched_getaffinity(0))), help="stages at a time")
    parser.add_argument("--out", type=Path, default=Path("gpu-run"))
    options = parser.parse_args()
    if not (options.minutes > 0 and options.jobs > 0):
        parser.error("--minutes and --jobs must be above 0")

    out = options.out.resolve()
    use_checkout(out)
    import torch

    device = "cuda" if options.profile == "paper" else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} finds no CUDA device. PROFILE=quick rehearses this on the CPU.")
    if not Path(os.environ.get("WINORDX_DATA", ""), "physionet2012").is_dir():
        print("WINORDX_DATA holds no physionet2012/, so the ICU tables need it from your cache or the network.")

    unpack(out)
    try:
        states = run_steps(out, options.profile, device, options.jobs, began + 60 * options.minutes)
    finally:
        pack(out)
    print(*(f"{name}: {state}" for name, state in states.items()), sep="\n")
    if names := tables_to_do(out, options.profile):
        print(f"Run this again for {', '.join(names)}.")
    print(f"The archives are in {out / 'archives'}. `make redraw` draws the figures from them.")
    return int("failed" in states.values())


if __name__ == "__main__":
    sys.exit(main())
