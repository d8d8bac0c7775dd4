"""The experiments run at the quick size, also through `make gpu`, and a run that is killed gives the same tables."""

import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from dataclasses import replace
from pathlib import Path

import joblib
import pandas as pd
import psutil
import pytest

from winordx.cli import main
from winordx.paper.experiments import PROFILES, PerFold, Run, Sized, read_table, with_costs, write_table
from winordx.paper.reproduce import EXPERIMENTS, reproduce, result

ROOT = Path(__file__).parents[1]
GPU = runpy.run_path(str(ROOT / "tools/gpu.py"))


def arguments(folder, *more):
    return [
        "reproduce",
        "--profile",
        "quick",
        "--out",
        str(folder / "results"),
        "--cache",
        str(folder / "cache"),
        *more,
    ]


# `make` in a copy of the project, which has no environment of its own and must not make one.
TOOLS = [f"PYTHON={sys.executable}", f"BIN={Path(sys.executable).parent}", "--old-file=.venv/installed-dev"]
MAKE = ["make", *TOOLS, "PROFILE=quick", "MINUTES=120"]


def make(checkout, *words):
    done = subprocess.run([*MAKE, *words], cwd=checkout, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def packed(path):
    """The name of each file in an archive, without its folders and ending."""
    if not path.exists():
        return set()
    with tarfile.open(path) as archive:
        return {Path(name).stem for name in archive.getnames()}


def kill_make_gpu(checkout, folder, table, how):
    """Run `make gpu` until it has packed this table, and then send the signal to all of its processes."""
    command = [*MAKE, "gpu", f"GPU_OUT={folder}", "ARGS=--jobs 1"]
    process = subprocess.Popen(command, cwd=checkout, start_new_session=True)
    while table not in packed(checkout / folder / "archives/tables.tar.gz"):
        assert process.poll() is None
        time.sleep(0.5)
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, how)
    assert process.wait() != 0
    _, alive = psutil.wait_procs(family, timeout=10)
    assert all(member.status() == psutil.STATUS_ZOMBIE for member in alive)


@pytest.fixture
def checkout(tmp_path):
    for folder in ("winordx", "tools", "tests", "nbs/20_figures", "nbs/results/cpu"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for name in ("Makefile", "settings.ini", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


@pytest.mark.long
@pytest.mark.filterwarnings("default::UserWarning")
def test_a_rehearsal_of_make_gpu_and_make_redraw(real_data, checkout):
    for name in ("physionet2012", "sentiment", "mimic3-demo"):
        real_data(name)

    # Each sitting is on a bare machine, to which only the archives travel.
    kill_make_gpu(checkout, "first", "synthetic", signal.SIGKILL)
    assert re.search(r"\d\d passed", (checkout / "first/logs/tests-done.log").read_text())
    assert {"winit_speed", "window_time"} <= packed(checkout / "first/archives/tables.tar.gz")

    shutil.copytree(checkout / "first/archives", checkout / "second/archives")
    kill_make_gpu(checkout, "second", "icu_variants", signal.SIGTERM)
    finished = {path.stem for path in checkout.glob("second/results/quick/*.csv")}
    assert finished <= packed(checkout / "second/archives/tables.tar.gz")

    shutil.copytree(checkout / "second/archives", checkout / "third/archives")
    printed = make(checkout, "gpu", "GPU_OUT=third", "ARCHIVES=elsewhere/archives", "ARGS=--jobs 1")
    assert re.findall(r"Running the (\w+)", printed) == ["experiments"]
    assert "tests: done\nbenchmark: done\nexperiments: done" in printed and "again" not in printed
    assert "Running" not in make(checkout, "gpu", "GPU_OUT=elsewhere")
    assert list(checkout.glob("elsewhere/stages/quick/_trained-*.wx"))

    for_the_cpu = [name for name in EXPERIMENTS if not (checkout / f"elsewhere/results/quick/{name}.csv").exists()]
    assert for_the_cpu == [name for name, experiment in EXPERIMENTS.items() if not experiment.uses_device]
    assert main(arguments(checkout / "nbs", "--only", ",".join(for_the_cpu), "--jobs", "1")) == 0
    assert "Success" in make(checkout, "redraw", "GPU_OUT=elsewhere")

    for name in EXPERIMENTS:
        quick, stored = (read_table(checkout / f"nbs/results/{profile}/{name}.csv") for profile in ("quick", "cpu"))
        assert len(quick) and set(quick) <= set(stored), name
        assert {"profile", "device", "seed", "sizes", "seconds", "hardware"} <= quick.attrs.keys() & stored.attrs.keys()
    assert "quick profile, on" in (checkout / "nbs/20_figures/00_winit_synthetic.ipynb").read_text(encoding="utf-8")
    assert not (checkout / ".venv").exists()


@pytest.fixture(scope="module")
def quick_run(tmp_path_factory):
    return Run(PROFILES["quick"], tmp_path_factory.mktemp("stages"))


@pytest.mark.filterwarnings("ignore:.*may be too short")
@pytest.mark.parametrize(
    "name",
    [
        "synthetic_windows",
        "icu_masked_by_hour",
        "generator_losses",
        "icu_variants",
        "icu_removals",
        "replacements",
        "window_time",
        "fading_episodes",
    ],
)
def test_a_piece_on_synthetic_data_has_the_columns_of_the_stored_table(name, quick_run):
    experiment = EXPERIMENTS[name]
    if isinstance(experiment, PerFold):
        experiment = replace(experiment, data=["state"])
    rows = experiment.pieces(quick_run)[0]()
    assert len(rows) and set(rows) == set(read_table(ROOT / f"nbs/results/cpu/{name}.csv"))


def test_the_benchmark_prints_and_stores_a_table(tmp_path, capsys):
    assert main(["bench", "--quick", "--profile", "quick", "--out", str(tmp_path)]) == 0
    assert "GRU of 200" in capsys.readouterr().out
    table = read_table(tmp_path / "quick/winit_speed.csv")
    assert set(table) == set(read_table(ROOT / "nbs/results/cpu/winit_speed.csv"))
    assert table.attrs["sizes"] == {"series": 1, "cohort": 2, "most_steps": 6, "repeats": 1, "quick": True}
    assert table.query("model == 'ConvNet'")["route"].tolist() == ["streamed-conv"]
    assert table["largest_difference"].max() < 1e-5


def test_a_step_of_make_gpu_ends_with_its_time_and_takes_its_workers_along(tmp_path):
    def attempt(code, seconds=600, meanwhile=lambda: None):
        return GPU["run_step"](tmp_path, "step", [sys.executable, "-c", code], time.time() + seconds, meanwhile)

    assert attempt("import time; time.sleep(3600)", seconds=0.2) == "unfinished"
    assert attempt("raise SystemExit(1)") == "failed"
    assert attempt("print('at last')") == "done"
    assert {path.name: path.read_text() for path in tmp_path.glob("logs/*")} == {"step-done.log": "at last\n"}

    log = tmp_path / "logs/step-unfinished.log"
    workers = []

    def find_the_worker():
        while not log.read_text().endswith("\n"):
            time.sleep(0.01)
        workers.append(psutil.Process(int(log.read_text())))

    with_worker = "import subprocess; p = subprocess.Popen(['sleep', '60']); print(p.pid, flush=True); p.wait()"
    assert attempt(with_worker, seconds=1, meanwhile=find_the_worker) == "unfinished"
    _, alive = psutil.wait_procs(workers, timeout=2)
    assert workers and all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)


def test_make_gpu_takes_speed_first_and_leaves_out_what_needs_no_gpu(tmp_path):
    write_table(tmp_path / "results/paper/synthetic_windows.csv", pd.DataFrame({"value": [1]}), {})
    speed, tables = GPU["tables_to_do"](tmp_path, "paper").values()
    assert speed == ["winit_speed", "window_time"]
    in_order = ["synthetic", "icu_masking", "icu_variants", "medical_curves", "icu_architectures", "icu_removals"]
    assert [name for name in tables if name in in_order] == in_order
    assert not {"shapley_error", "many_players", "sentiment_curves", "memory", "synthetic_windows"} & set(tables)


def test_the_archives_keep_to_their_size_and_restore_the_smallest_stages(tmp_path):
    megabytes = {"comparison-a": 0.01, "_some_scores-a": 0.01, "_trained-a": 6, "_trained-b": 7, "_trained-c": 8}
    (tmp_path / "here/stages/paper").mkdir(parents=True)
    for name, size in megabytes.items():
        (tmp_path / f"here/stages/paper/{name}.wx").write_bytes(bytes(int(size * 2**20)))
    write_table(tmp_path / "here/results/paper/synthetic.csv", pd.DataFrame({"value": [1]}), {})
    GPU["pack"](tmp_path / "here", tmp_path / "there/archives")
    GPU["unpack"](tmp_path / "there")
    restored = {path.stem for path in tmp_path.glob("there/*/paper/*")}
    assert restored == {"synthetic", "comparison-a", "_trained-a", "_trained-b"}


def test_make_gpu_names_a_missing_dependency_of_a_dependency(tmp_path, monkeypatch):
    use_checkout = GPU["use_checkout"]
    monkeypatch.setitem(use_checkout.__globals__, "distributions", lambda name: [name != "platformdirs"])
    with pytest.raises(SystemExit, match="lacks platformdirs"):
        use_checkout(tmp_path)


def test_a_slow_piece_holds_up_no_other_table_and_keeps_its_place(tmp_path, monkeypatch):
    later_table = tmp_path / "cpu/sensitivity.csv"

    def waiting(part=0, parts=1):
        give_up = time.time() + 60
        while part == 0 and not later_table.exists():
            assert time.time() < give_up
            time.sleep(0.01)
        return pd.DataFrame({"part": [part]})

    monkeypatch.setitem(EXPERIMENTS, "seven_players", Sized(waiting, quick={}, parts=2))
    monkeypatch.setitem(EXPERIMENTS, "sensitivity", Sized(lambda: pd.DataFrame({"value": [1]}), quick={}))
    monkeypatch.setattr("winordx.paper.reproduce._attempt_on_one_thread", with_costs)  # threads share that setting
    with joblib.parallel_config("threading"):
        reproduce("cpu", ["seven_players", "sensitivity"], folder=tmp_path, cache=tmp_path / "stages", jobs=2)
    assert read_table(tmp_path / "cpu/seven_players.csv")["part"].tolist() == [0, 1]


def test_a_notebook_prefers_the_full_size_table(tmp_path, monkeypatch):
    for profile, name in [("cpu", "synthetic"), ("paper", "synthetic"), ("cpu", "sensitivity")]:
        write_table(tmp_path / f"results/{profile}/{name}.csv", pd.DataFrame({"value": [1]}), {"profile": profile})
    monkeypatch.chdir(tmp_path / "results")
    assert result("synthetic").attrs["profile"] == "paper"
    assert result("synthetic", "cpu").attrs["profile"] == "cpu"
    assert result("sensitivity").attrs["profile"] == "cpu"


def test_a_failing_experiment_stops_no_other(tmp_path, monkeypatch):
    def broken():
        raise RuntimeError("out of luck")

    monkeypatch.setitem(EXPERIMENTS, "many_players", Sized(broken, quick={}))
    with pytest.raises(ExceptionGroup, match="many_players: out of luck"):
        main(arguments(tmp_path, "--only", "many_players,sensitivity", "--jobs", "1"))
    assert [path.name for path in tmp_path.glob("results/quick/*")] == ["sensitivity.csv"]


@pytest.mark.filterwarnings("ignore:.*stays have no vital sign")
def test_one_setting_reruns_the_icu_tables_on_mimic(real_data, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    options = ["--icu", "mimic3", "--root", str(real_data("mimic3-demo") / "mimic3-demo"), "--only", "icu_saliency"]
    assert main(arguments(tmp_path, *options, "--jobs", "1")) == 0
    table = read_table(tmp_path / "results/quick-mimic3/icu_saliency.csv")
    assert table.attrs["icu"] == "mimic3" and "anion gap" in set(table["feature"])


def test_missing_data_stops_only_its_own_experiment(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    options = ["--icu", "mimic3", "--root", str(tmp_path), "--only", "icu_saliency,sensitivity"]
    assert main(arguments(tmp_path, *options, "--jobs", "1")) == 2
    assert "were left out.\nicu_saliency: " in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("results/quick/*")] == ["sensitivity.csv"]


@pytest.mark.parametrize(
    ("names", "jobs", "kills"),  # the run is killed when it has so many stages
    [
        (["synthetic_saliency"], "1", [5]),
        pytest.param(["synthetic", "synthetic_windows"], "2", [3, 30], marks=pytest.mark.long),
    ],
)
def test_being_killed_changes_nothing(names, jobs, kills, tmp_path):
    only = ["--only", ",".join(names)]
    assert main(arguments(tmp_path / "calm", *only, "--jobs", "1")) == 0
    command = [Path(sys.executable).with_name("winordx"), *arguments(tmp_path / "rough", *only, "--jobs", jobs)]
    for stages in kills:
        process = subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL)
        while len(list(tmp_path.glob("rough/cache/quick/*.wx"))) < stages and process.poll() is None:
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
    assert main(arguments(tmp_path / "rough", *only, "--jobs", "1")) == 0
    for name in names:
        calm, rough = (read_table(tmp_path / run / f"results/quick/{name}.csv") for run in ("calm", "rough"))
        pd.testing.assert_frame_equal(rough, calm, check_exact=True)
