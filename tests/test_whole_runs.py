"""The demos at full size, held to their targets."""

import re

from winordx.cli import main


def number(pattern, text):
    return float(re.search(pattern + r" ([\d.]+\d)", text)[1])


def figures(folder):
    return sorted(path.name for path in folder.iterdir() if path.read_bytes().startswith(b"\x89PNG"))


def test_demo_finds_the_delayed_spike(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert number("AUPRC", printed) >= 0.99 and number("mean rank", printed) < 1.1
    assert "feature 0 spiked to" in (tmp_path / "delayed_spike-report.html").read_text(encoding="utf-8")
    assert printed.index("Why this prediction?") < printed.index("WinIT") < printed.index("order effect")
    assert figures(tmp_path) == [f"delayed_spike-{name}.png" for name in ("ordshap", "waterfall", "winit")]


def test_demo_explains_a_real_stay(real_data, tmp_path, capsys):
    root = real_data("physionet2012")
    assert main(["demo", "--data", "physionet2012", "--root", str(root), "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert number("last hour:", printed) >= 0.82 and number("predicted risk", printed) > 0.5
    assert "resume engine" in printed and re.search(r"feature +hour +value", printed)
    assert "hours 42 to 47" in printed
    assert figures(tmp_path) == [f"physionet2012-{name}.png" for name in ("ordshap", "waterfall", "winit")]
