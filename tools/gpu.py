"""The work behind `make gpu`: the CUDA tests, the timings, and the full-size tables, a few minutes at a time.

It installs nothing and needs no network. All that it makes lies in one folder:

    results/    the tables
    stages/     trained models, scores and pieces of tables
    logs/       what each step printed
    archives/   tables.tar.gz (results/ and logs/) and stages.tar.gz, to carry home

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
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import distributions
from itertools import accumulate
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WINORDX = [sys.executable, "-c", "import sys; from winordx.cli import main; sys.exit(main())"]
ALSO_NEEDED = ["pytest", "packaging", "platformdirs", "requests"]  # the last three by pooch
STAGE_BYTES = 15 * 2**20  # with the checkout and the ICU data, this stays under 64 MiB
SCORES = re.compile(r"_scores-|winit_result-")  # stages that are too large to carry
PACK_EVERY = 10  # seconds


def use_checkout(out: Path) -> None:
    """Make this checkout importable, here and in child processes, as if it were installed."""
    settings = configparser.ConfigParser()
    settings.read(ROOT / "settings.ini")
    required = [re.match(r"[\w-]+", entry)[0] for entry in settings["DEFAULT"]["requirements"].split()]
    missing = [name for name in [*required, *ALSO_NEEDED] if not any(distributions(name=name))]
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


def write_archive(path: Path, out: Path, files: list[Path]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path.with_suffix(".partial"), "w:gz", compresslevel=1) as archive:
        for file in files:
            archive.add(file, file.relative_to(out))
    path.with_suffix(".partial").replace(path)


def pack(out: Path, archives: Path) -> None:
    """Pack the tables, and as many stages as fit, smallest first: pieces of tables, then trained models."""
    write_archive(archives / "tables.tar.gz", out, sorted([*out.glob("results/*/*.csv"), *out.glob("logs/*.log")]))
    sizes = {path: path.stat().st_size for path in out.glob("stages/*/*.wx") if not SCORES.search(path.name)}
    smallest_first = sorted(sizes, key=sizes.get)
    totals = accumulate(sizes[path] for path in smallest_first)
    fitting = [path for path, total in zip(smallest_first, totals) if total <= STAGE_BYTES]
    write_archive(archives / "stages.tar.gz", out, fitting)


def kill_with_workers(process: subprocess.Popen) -> None:
    """No work is harmed: a stage's file is whole or absent."""
    import psutil  # only once `use_checkout` has found it

    workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            worker.kill()
    process.wait()


def run_step(out: Path, name: str, command: list[str], deadline: float, meanwhile: Callable[[], None]) -> str:
    """Run a command, and call `meanwhile` every few seconds. Return "done", "failed" or "unfinished"."""
    logs = {state: out / "logs" / f"{name}-{state}.log" for state in ("done", "failed", "unfinished")}
    if time.time() >= deadline:
        return "unfinished"
    print(f"Running the {name}; see {logs['unfinished']}", flush=True)
    logs["failed"].unlink(missing_ok=True)
    logs["unfinished"].parent.mkdir(parents=True, exist_ok=True)
    with logs["unfinished"].open("w") as log:
        process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)
        try:
            while process.poll() is None:
                if time.time() >= deadline:
                    return "unfinished"
                with suppress(subprocess.TimeoutExpired):
                    process.wait(min(PACK_EVERY, deadline - time.time()))
                meanwhile()
        finally:
            if process.poll() is None:
                kill_with_workers(process)
    state = "done" if process.returncode == 0 else "failed"
    print(logs["unfinished"].read_text(errors="replace")[-4000:], flush=True)
    logs["unfinished"].replace(logs[state])
    return state


def tables_to_do(out: Path, profile: str) -> dict[str, list[str]]:
    """The experiments of each step that have no table yet. Those that need no GPU, or a download, are in neither."""
    from winordx.paper.reproduce import EXPERIMENTS

    stored = {path.stem for path in out.glob(f"results/{profile}/*.csv")}
    on_device = [name for name, entry in EXPERIMENTS.items() if entry.uses_device and not entry.downloads]
    wanted = [name for name in on_device if name not in stored]
    speed = [name for name in wanted if EXPERIMENTS[name].timed]
    return {"benchmark": speed, "experiments": [name for name in wanted if name not in speed]}


def run_steps(out: Path, archives: Path, profile: str, jobs: int, deadline: float) -> dict[str, str]:
    """Time on a GPU is rare, so a step that fails or hangs does not cost the later ones their turn."""
    commands = {}
    if not (out / "logs" / "tests-done.log").exists():
        pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
        commands["tests"] = [*pytest, "tests/test_cuda.py"]
    folders = ["--out", str(out / "results"), "--cache", str(out / "stages")]
    for step, names in tables_to_do(out, profile).items():
        if names:
            options = ["--profile", profile, "--only", ",".join(names), "--jobs", str(jobs)]
            commands[step] = [*WINORDX, "reproduce", *folders, *options]

    states = dict.fromkeys(["tests", "benchmark", "experiments"], "done")
    for number, (step, command) in enumerate(commands.items(), 1):
        halfway = (time.time() + deadline) / 2
        until = deadline if number == len(commands) else halfway
        states[step] = run_step(out, step, command, until, meanwhile=partial(pack, out, archives))
    return states


def main() -> int:
    began = time.time()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--profile", choices=["paper", "quick"], default="paper", help="quick rehearses on the CPU")
    parser.add_argument("--minutes", type=float, default=9, help="stop work after so long; packing takes seconds more")
    parser.add_argument("--jobs", type=int, default=min(8, len(os.sched_getaffinity(0))), help="stages at a time")
    parser.add_argument("--out", type=Path, default=Path("gpu-run"))
    parser.add_argument("--archives", type=Path, help="where to write them; by default archives/ under --out")
    options = parser.parse_args()
    if not (options.minutes > 0 and options.jobs > 0):
        parser.error("--minutes and --jobs must be above 0")

    out = options.out.resolve()
    archives = options.archives or out / "archives"
    use_checkout(out)
    import torch

    device = "cuda" if options.profile == "paper" else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} finds no CUDA device. PROFILE=quick rehearses this on the CPU.")
    if not Path(os.environ.get("WINORDX_DATA", ""), "physionet2012").is_dir():
        print("WINORDX_DATA holds no physionet2012/, so the ICU tables need it from your cache or the network.")

    os.environ["WINORDX_TEST_DEVICE"] = device
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped. Run this again to go on."))
    unpack(out)
    try:
        states = run_steps(out, archives, options.profile, options.jobs, began + 60 * options.minutes)
    finally:
        pack(out, archives)
    print(*(f"{name}: {state}" for name, state in states.items()), sep="\n")
    if names := [name for names in tables_to_do(out, options.profile).values() for name in names]:
        print(f"Run this again for {', '.join(names)}.")
    print(f"The archives are in {archives}. `make redraw` draws the figures from them.")
    return int("failed" in states.values())


if __name__ == "__main__":
    sys.exit(main())
