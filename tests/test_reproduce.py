"""The quick profile runs every experiment, and a run that is killed gives the same tables."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

from winordx.cli import main
from winordx.paper.registry import EXPERIMENTS
from winordx.paper.results import read_table

NBS = Path(__file__).parents[1] / "nbs"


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


@pytest.mark.filterwarnings("default::UserWarning")
def test_every_experiment_and_its_figures(real_data, tmp_path):
    for name in ("physionet2012", "sentiment", "mimic3-demo"):
        real_data(name)
    assert main(arguments(tmp_path, "--jobs", "1")) == 0
    for name in EXPERIMENTS:
        quick, stored = read_table(tmp_path / f"results/quick/{name}.csv"), read_table(NBS / f"results/cpu/{name}.csv")
        assert (
            len(quick)
            and {"profile", "device", "seed", "sizes", "seconds", "hardware"}
            <= quick.attrs.keys() & stored.attrs.keys()
        )
        assert set(quick) <= set(stored), name

    shutil.copytree(NBS / "16_figures", tmp_path / "16_figures")
    shutil.copy(NBS.parent / "pyproject.toml", tmp_path)
    command = [Path(sys.executable).with_name("nbdev-test"), ".", "--n-workers", "0"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"WINORDX_PROFILE": "quick"}, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Success" in done.stdout, done.stdout + done.stderr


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


def test_being_killed_changes_nothing(tmp_path):
    only = ["--only", "synthetic,synthetic_windows"]
    assert main(arguments(tmp_path / "calm", *only, "--jobs", "1")) == 0
    command = [Path(sys.executable).with_name("winordx"), *arguments(tmp_path / "rough", *only, "--jobs", "2")]
    for stages in (3, 30):
        process = subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL)
        while len(list(tmp_path.glob("rough/cache/quick/*.wx"))) < stages and process.poll() is None:
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
    assert main(arguments(tmp_path / "rough", *only, "--jobs", "1")) == 0
    for name in ("synthetic", "synthetic_windows"):
        calm, rough = (read_table(tmp_path / run / f"results/quick/{name}.csv") for run in ("calm", "rough"))
        pd.testing.assert_frame_equal(rough, calm, check_exact=True)
