"""The demos. At full size they take minutes, and are held to their targets."""

import re
from dataclasses import replace

import pytest

import winordx as wx
from winordx.cli import main
from winordx.cli.commands import run_demo


def number(pattern, text):
    return float(re.search(pattern + r" ([\d.]+\d)", text)[1])


def figures(folder):
    return sorted(path.name for path in folder.iterdir() if path.read_bytes().startswith(b"\x89PNG"))


def first_hours(stays, hours=8):
    cut = {name: getattr(stays, name)[:, :hours] for name in ("x", "raw", "measured")}
    return replace(stays, lengths=stays.lengths.clip(max=hours), **cut)


def test_a_small_demo_on_real_stays_resumes(real_data, tmp_path, capsys):
    icu = wx.datasets.physionet2012(real_data("physionet2012"))
    survivor_and_death = icu.test[[icu.test.y.argmin(), icu.test.y.argmax()]]
    small = replace(icu, train=first_hours(icu.train[:40]), test=first_hours(survivor_and_death))
    run_demo(small, tmp_path, epochs=1, progress=False)
    printed = capsys.readouterr().out
    assert "resume engine" in printed and printed.index("Why this prediction?") < printed.index("order effect")
    assert figures(tmp_path) == [f"physionet2012-{name}.png" for name in ("ordshap", "waterfall", "winit")]


@pytest.mark.long
def test_demo_finds_the_delayed_spike(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert number("AUPRC", printed) >= 0.99 and number("mean rank", printed) < 1.1
    assert "feature 0 spiked to" in (tmp_path / "delayed_spike-report.html").read_text(encoding="utf-8")
    assert printed.index("Why this prediction?") < printed.index("WinIT") < printed.index("order effect")
    assert figures(tmp_path) == [f"delayed_spike-{name}.png" for name in ("ordshap", "waterfall", "winit")]


@pytest.mark.long
def test_demo_explains_a_real_stay(real_data, tmp_path, capsys):
    root = real_data("physionet2012")
    assert main(["demo", "--data", "physionet2012", "--root", str(root), "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert number("last hour:", printed) >= 0.82 and number("predicted risk", printed) > 0.5
    assert "resume engine" in printed and re.search(r"feature +hour +value", printed)
    assert "hours 42 to 47" in printed
    assert figures(tmp_path) == [f"physionet2012-{name}.png" for name in ("ordshap", "waterfall", "winit")]
