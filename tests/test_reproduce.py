"""The experiments run at the quick size, also through `make gpu`, and a run that is killed gives the same tables."""

import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from winordx.cli import main
from winordx.paper.experiments import PROFILES, PerFold, Run, Sized, read_table, write_table
from winordx.paper.registry import EXPERIMENTS
from winordx.paper.reproduce import result

ROOT = Path(__file__).parents[1]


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


def make(checkout, *words):
    """`make` in a copy of the project, which has no environment of its own and must not make one."""
    tools = [f"PYTHON={sys.executable}", f"BIN={Path(sys.executable).parent}", "--old-file=.venv/installed-dev"]
    done = subprocess.run(["make", *tools, "PROFILE=quick", *words], cwd=checkout, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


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
    printed = make(checkout, "gpu", "ARGS=--jobs 1")
    assert "tests: done\nbenchmark: done\nexperiments: done" in printed and "again" not in printed
    assert re.search(r"\d\d passed", (checkout / "gpu-run/logs/tests-done.log").read_text())

    # Only the archives travel. On a bare machine they are enough to go on, here with nothing left to do.
    shutil.copytree(checkout / "gpu-run/archives", checkout / "elsewhere/archives")
    assert "Running" not in make(checkout, "gpu", "GPU_OUT=elsewhere")
    assert list(checkout.glob("elsewhere/stages/quick/_trained-*.wx"))

    downloading = [name for name, experiment in EXPERIMENTS.items() if experiment.downloads]
    assert not [name for name in downloading if (checkout / f"elsewhere/results/quick/{name}.csv").exists()]
    assert main(arguments(checkout / "nbs", "--only", ",".join(downloading), "--jobs", "1")) == 0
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
        "icu_controls",
        "replacements",
        "sharper",
        "auto_window",
        "window_time",
        "planted_episodes",
        "fading_episodes",
        "cohort_speed",
        "captum_speed",
    ],
)
def test_a_piece_on_synthetic_data_has_the_columns_of_the_stored_table(name, quick_run):
    experiment = EXPERIMENTS[name]
    if isinstance(experiment, PerFold):
        experiment = replace(experiment, data=["state"])
    rows = experiment.pieces(quick_run)[0]()
    assert len(rows) and set(rows) == set(read_table(ROOT / f"nbs/results/cpu/{name}.csv"))


def test_the_benchmark_prints_and_stores_a_table(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("winordx.paper.reproduce.TITLES", {"causal_speed": "Two models"})
    assert main(["bench", "--quick", "--profile", "quick", "--out", str(tmp_path)]) == 0
    assert "Two models (2 series)" in capsys.readouterr().out
    table = read_table(tmp_path / "quick/causal_speed.csv")
    assert table.attrs["sizes"] == {"series": 2, "steps": 12, "repeats": 1, "quick": True}
    assert table["engine"].tolist() == ["causal", "causal"]


def test_a_step_of_make_gpu_ends_with_its_time_and_is_tried_again(tmp_path):
    run_step = runpy.run_path(ROOT / "tools/gpu.py")["run_step"]

    def attempt(code, seconds=600):
        return run_step(tmp_path, "step", [sys.executable, "-c", code], time.time() + seconds)

    assert attempt("import time; time.sleep(3600)", seconds=0.2) == "unfinished"
    assert attempt("raise SystemExit(1)") == "failed"
    assert attempt("print('at last')") == "done"
    assert attempt("raise SystemExit(1)") == "done"  # not run again
    assert {path.name: path.read_text() for path in tmp_path.glob("logs/*")} == {"step-done.log": "at last\n"}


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

    monkeypatch.setitem(EXPERIMENTS, "crossover", Sized(broken, quick={}))
    with pytest.raises(ExceptionGroup, match="crossover: out of luck"):
        main(arguments(tmp_path, "--only", "crossover,sensitivity", "--jobs", "1"))
    assert [path.name for path in tmp_path.glob("results/quick/*")] == ["sensitivity.csv"]


@pytest.mark.filterwarnings("ignore:.*stays have no vital sign")
def test_one_setting_reruns_the_icu_tables_on_mimic(real_data, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    options = ["--icu", "mimic3", "--root", str(real_data("mimic3-demo") / "mimic3-demo"), "--only", "icu_saliency"]
    assert main(arguments(tmp_path, *options, "--jobs", "1")) == 0
    table = read_table(tmp_path / "results/quick-mimic3/icu_saliency.csv")
    assert table.attrs["icu"] == "mimic3" and "anion gap" in set(table["feature"])


def test_missing_data_stops_only_its_own_experiment(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WINORDX_DATA", str(tmp_path))
    assert main(arguments(tmp_path, "--only", "mimic_memory,sensitivity", "--jobs", "1")) == 2
    assert "mimic_memory: This needs the MIMIC-III demo" in capsys.readouterr().err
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
