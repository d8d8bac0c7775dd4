"""Programs and folders from release 0.1.0 keep working, and give the numbers that they gave."""

import json
import shutil

import numpy as np
import pins
import pytest
from numpy.testing import assert_allclose

import winordx as wx

PINNED = json.loads((pins.RELEASED / "interface-0.1.0.json").read_text())
NUMBERS = dict(np.load(pins.RELEASED / "numbers-0.1.0.npz"))
TRAINED = ("FIT", "WinIT, a trained generator")  # training magnifies the rounding of another processor
DROPPED_EXPERIMENTS = {  # the changelog lists them
    "auto_window",
    "captum_speed",
    "causal_speed",
    "cohort_memory",
    "cohort_speed",
    "crossover",
    "masking_speed",
    "mimic_memory",
    "monitor_cost",
    "ordshap_memory",
    "planted_episodes",
    "sharper",
    "winit_memory",
    "winit_scaling",
}
NEW_DEFAULTS = {("winordx.WinIT", "compile"): "'auto'"}  # which change no number


def test_every_public_name_keeps_its_parameters():
    current = pins.interface()
    assert len(PINNED["names"]) > 150
    assert not PINNED["names"].keys() - current.keys()
    for name, released in PINNED["names"].items():
        if released is None:
            continue
        released_names = [parameter[0] for parameter in released]
        kept = [parameter for parameter in current[name] if parameter[0] in released_names]
        added = [parameter for parameter in current[name] if parameter[0] not in released_names]
        assert [parameter[:2] for parameter in kept] == [parameter[:2] for parameter in released], name
        for (argument, _, default), new in zip(released, kept):
            assert NEW_DEFAULTS.get((name, argument), default) in (None, new[2]), name  # one may gain a default
        assert all(kind == "KEYWORD_ONLY" and default is not None for _, kind, default in added), name


def test_every_flag_and_experiment_is_still_offered():
    current = pins.command_line()
    for command, released in PINNED["command line"].items():
        assert released and set(released) - DROPPED_EXPERIMENTS <= set(current[command]), command


def check_ordshap(name, result, released, monkeypatch):
    """What was exact is pinned. What was sampled must lie within its error of the answer, and be as precise as it was.

    The answer comes from 14,000 calls. That is exact up to six players, and for nine it has an error of its own.
    """
    assert (result.calls <= released["calls"]).all()
    for field in ("predictions", "base", "target"):
        assert_allclose(getattr(result, field), released[field], atol=1e-5, rtol=1e-4)
    was_exact = ~released["value_se"].any(1)
    for field in released.keys() - {"calls"}:
        assert_allclose(getattr(result, field)[was_exact], released[field][was_exact], atol=1e-5, rtol=1e-4)
    if was_exact.all():
        return

    explainer = wx.OrdShap
    monkeypatch.setattr(wx, "OrdShap", lambda model, **given: explainer(model, **given | {"budget": 14_000, "seed": 9}))
    answer = pins.results()[name]()
    for field in ("value", "position", "order_effect"):
        error, released_error = getattr(result, f"{field}_se"), released[f"{field}_se"]
        assert np.linalg.norm(error) <= 1.5 * np.linalg.norm(released_error)
        for scores, its_error in [(getattr(result, field), error), (released[field], released_error)]:
            margin = 4 * np.hypot(its_error, getattr(answer, f"{field}_se")) + 1e-5
            assert (abs(scores - getattr(answer, field)) <= margin).all(), field


@pytest.mark.parametrize("name", PINNED["meta"])
def test_an_explainer_gives_its_released_numbers(name, monkeypatch):
    # A correction supersedes the three pins "Dynamask, binary", "Dynamask, lstm" and "Dynamask, conv": the release
    # broke ties by position, and Dynamask shuffles them by its seed. With the shuffle taken out, the pins must hold.
    monkeypatch.setattr(
        "winordx.baselines.dynamask.tie_orders", lambda x, seed, cells: np.tile(np.arange(cells), (len(x), 1))
    )
    result = pins.results()[name]()
    released = {key.partition(": ")[2]: array for key, array in NUMBERS.items() if key.startswith(f"{name}: ")}
    assert released
    assert all(getattr(result, field).dtype == expected.dtype for field, expected in released.items())
    if name.startswith("OrdShap"):
        check_ordshap(name, result, released, monkeypatch)
    else:
        tolerance = 1e-3 if name.startswith(TRAINED) else 1e-5
        for field, expected in released.items():
            assert_allclose(getattr(result, field), expected, atol=tolerance, rtol=1e-4)

    meta = json.loads(json.dumps(dict(result.meta)))
    for key, expected in PINNED["meta"][name].items():
        if key == "refused":  # `skipped` holds these reasons, by route
            assert key not in meta
            assert expected.keys() <= meta["skipped"].keys()
        elif key == "compile":
            assert meta[key] == "auto"
        elif key in ("version", "probe_calls"):
            assert key in meta
        else:
            assert meta[key] == expected, key


def test_what_builds_on_results_gives_its_released_numbers():
    for name, array in pins.other_numbers().items():
        assert_allclose(array, NUMBERS[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", ["winit", "winit-at", "ordshap", "afo", "ig"])
def test_a_folder_stopped_halfway_is_finished(name, tmp_path):
    folder = shutil.copytree(pins.RELEASED / "halfway-0.1.0" / name, tmp_path / name)
    released_shards = {path: path.read_bytes() for path in folder.glob("shard-*.wx")}
    assert len(released_shards) == 3

    call = pins.long_calls()[name]
    finished = call(folder)
    assert all(path.read_bytes() == content for path, content in released_shards.items())
    for field, expected in pins.numbers_of(call(None)).items():
        assert_allclose(getattr(finished, field), expected, atol=1e-5, err_msg=field)
