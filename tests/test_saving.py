"""What is saved comes back whole, also from the files of every released format."""

import json
import os
import pickle
import shutil
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_equal
from zoo import D, series

import winordx as wx
from winordx.core import storage
from winordx.core.series import as_split

FORMATS = Path(__file__).with_name("formats")
MODELS = ["GRUClassifier", "LSTMClassifier", "ConvClassifier", "TransformerClassifier"]
GENERATORS = ["CarryGenerator", "MarginalGenerator", "GRUGenerator"]


def ward():
    times = pd.date_range("2024-03-31", periods=5, freq="h", tz="Europe/Berlin")
    table = pd.DataFrame({"id": ["=cmd()"] * 5 + ["é"] * 3, "t": [*times, *times[:3]], "y": ["up"] * 5 + ["down"] * 3})
    table[["+dose", "pulse", "@x"]] = series(1, 8)[0]
    return wx.datasets.from_frame(table, id="id", time="t", label="y", test_fraction=None).test


def forecast_revision():
    load = pd.DataFrame({"zone": "=north", "t": pd.date_range("2024-03-28", periods=100, freq="h", tz="Europe/Berlin")})
    load[["load", "wind", "heat"]] = series(1, 100)[0]
    sizes = {"context": 6, "horizon": 3, "past": ["wind"], "future": ["heat"], "period": 3}
    forecasts = wx.Forecasts(
        lambda x, future: x[:, -3:].sum(2) + future[..., 0], load, id="zone", time="t", value="load", **sizes
    )
    return forecasts.revision(load["t"][75], earlier=load["t"][72], later=load["t"][74])


def events():
    log = pd.DataFrame({"id": [1, 1, 1, 2, 2], "day": [1, 2, 2, 1, 3], "code": ["=a", "b", "NA", "b", "=a"]})
    return wx.datasets.from_events(log, id="id", time="day", code="code", test_fraction=None).test


def things():
    """One of each kind. The files in formats/ were made from these."""
    model, data = wx.models.GRUClassifier(D, hidden=4), ward()
    made = {
        "winit": wx.WinIT(model, window=2, generator="carry", groups={"g": [0, 2], "h": [1]}).attribute(data),
        "winit-at": wx.WinIT(model, generator="carry").attribute(data, at=-1),
        "ordshap": wx.OrdShap(model, baseline=0.0).attribute(data, block=2),
        "contributions": wx.Contributions(model, baseline=0.0).attribute(data, since=1),
        "fo": wx.baselines.FO(model).attribute(data),
    }
    three = wx.models.GRUClassifier(D, hidden=4, n_classes=3)
    rising = wx.Predictor(lambda x: x[..., 0].float().cumsum(1).square().sum(1), output="values")
    made |= {
        "outputs": wx.Contributions(three, baseline=0.0, interactions=2).attribute_outputs(
            data, players=[0, 0, 1, 1, 2]
        ),
        "revision": forecast_revision(),
        "events": wx.Contributions(rising).attribute(events()),
        "moves": wx.OrdShap(rising, moves=True, interactions=2).attribute(events()),
        "items": wx.Contributions.for_items(lambda lists: [len("".join(each)) ** 2 for each in lists], ["=a", "bcd"]),
    }
    made |= {name: getattr(wx.models, name)(D, hidden=8, layers=1, n_classes=3, seed=7).eval() for name in MODELS}
    options = {"GRUGenerator": {"hidden": 3, "horizon": 2, "epochs": 2}}
    return made | {name: getattr(wx.models, name)(**options.get(name, {})).fit(series(6)) for name in GENERATORS}


def behaviour(thing):
    if isinstance(thing, torch.nn.Module):
        tokens = isinstance(thing, wx.models.TransformerClassifier)
        return thing(torch.tensor([[1, 2, 0]]) if tokens else torch.tensor(series(1, 3))).detach().numpy()
    if hasattr(thing, "forecast"):
        return thing.forecast(torch.tensor(series(1, 3)), torch.arange(3), 2, torch.full((1, 3, 1, 2, D), 0.3)).numpy()
    thing.plot(len(thing) - 1)
    return thing.to_frame().select_dtypes("number").to_numpy(float)


def fields_of(result):
    return {field.name: getattr(result, field.name) for field in fields(result)} | {"data": vars(result.data)}


def test_round_trips(tmp_path):
    for name, thing in things().items():
        thing.save(tmp_path / name)
        loaded = wx.load(tmp_path / name)
        assert type(loaded) is type(thing)
        assert_equal(behaviour(loaded), behaviour(thing))
        if hasattr(thing, "data"):
            assert_equal(fields_of(loaded), fields_of(thing))
            pd.testing.assert_frame_equal(loaded.to_frame(), thing.to_frame())


@pytest.mark.parametrize("version", range(1, storage.FORMAT + 1))
def test_every_released_format_opens(version):
    with np.load(FORMATS / str(version) / "expected.npz") as expected:
        assert len(expected) == {1: 12, 2: 13, 3: 18}[version]
        for name in expected:
            assert_allclose(behaviour(wx.load(FORMATS / str(version) / name)), expected[name], atol=1e-5)
    table = wx.load(FORMATS / str(version) / "winit.wx").to_frame()
    assert (table["id"][0], str(table["when"][4]), table["feature"][0]) == ("=cmd()", "2024-03-31 03:00:00+02:00", "g")


def test_words_and_extras_of_format_2_open_whole():
    """The model of the words gave "un", "##kind", "words" and "hurt" 1, 2, 4 and 8, and added them up."""
    why, order = (wx.load(FORMATS / "2-more" / name) for name in ("words.wx", "word-order.wx"))
    words, worth = ["unkind", "words", "hurt", "hurt", "words"], [3, 4, 8, 8, 4]
    assert why.by_player()["player"].tolist() == order.players["label"].tolist() == words
    assert_allclose(why.by_player()["contribution"], worth)
    assert_allclose(order.to_frame()["value"], worth, atol=1e-6)
    assert why.by_player()["se"].isna().all() and "“hurt”" in why.sentence(0) and "unkind" in str(order.highlight(0))

    table = wx.load(FORMATS / "2-more/extras.wx").by_player()
    assert table["player"].tolist()[2:] == ["age", "dose, step 0", "dose, step 1"]
    assert_allclose(table["contribution"], [1, 2, 1, 3, 5], atol=1e-5)


def test_a_joint_generator_of_format_2_draws_what_it_drew():
    draw = wx.load(FORMATS / "2-more/JointGenerator.wx").conditional(torch.ones(1, 3, 2), torch.ones(1, 3, 1, 2))
    drawn = draw(torch.tensor([0]), torch.tensor([2]), torch.arange(2))
    assert_allclose(drawn.ravel(), [1, 0.97954029, 0.83851463, 1], atol=1e-6)


def test_a_folder_of_format_2_is_finished(tmp_path):
    folder = shutil.copytree(FORMATS / "2/shards", tmp_path / "shards")
    (folder / "shard-000001.wx").unlink()
    winit = wx.WinIT(wx.load(FORMATS / "2/GRUClassifier.wx"), generator="carry", window=2)
    finished = winit.attribute(wx.load(FORMATS / "2/shards").data, out=folder)
    assert_allclose(finished.values, wx.load(FORMATS / "2/shards").values, atol=1e-6)


def test_a_flipped_bit_is_refused_or_changes_nothing(tmp_path):
    intact = (FORMATS / "2/winit.wx").read_bytes()
    expected = storage.digest(storage.read(FORMATS / "2/winit.wx"))
    refused = 0
    for bit in np.random.default_rng(0).choice(8 * len(intact), 600, replace=False):
        damaged = bytearray(intact)
        damaged[bit // 8] ^= 1 << bit % 8
        (tmp_path / "damaged").write_bytes(damaged)
        try:
            assert storage.digest(storage.read(tmp_path / "damaged")) == expected
        except ValueError:
            refused += 1
    assert refused > 580


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_model_keeps_its_precision(dtype, tmp_path):
    (model := wx.models.LSTMClassifier(D, hidden=4).to(dtype)).save(tmp_path / "m")
    torch.testing.assert_close(wx.load(tmp_path / "m").state_dict(), model.state_dict(), rtol=0, atol=0)


def test_what_would_not_come_back_is_not_saved(tmp_path):
    changed = wx.models.GRUClassifier(D, hidden=4)
    changed.head[1] = torch.nn.Tanh()
    subclass = type("Mine", (wx.models.GRUClassifier,), {})(D)
    for thing, error in [
        (changed, "layers were changed"),
        (subclass, "Mine is not"),
        (wx.models.GRUGenerator(), "not fitted"),
    ]:
        with pytest.raises((ValueError, TypeError), match=error):
            thing.save(tmp_path / "m")
    assert not list(tmp_path.iterdir())


def test_bad_files(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    whole = (FORMATS / "1/winit.wx").read_bytes()
    cases = [(whole[:cut], "cut short|lost its beginning") for cut in (0, 7, 100, len(whole) // 2, len(whole) - 1)]
    cases += [
        (pickle.dumps(Trap()), "not saved by winordx"),
        (whole.replace(b'format\\": 1', b'format\\": 9'), "Upgrade"),
    ]
    for content, error in cases:
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(ValueError, match=error):
            wx.load(tmp_path / "bad")
    assert not (tmp_path / "ran").exists()


def test_an_interrupted_save_leaves_the_old_file(tmp_path, monkeypatch):
    (model := wx.models.GRUClassifier(D, hidden=4)).save(path := tmp_path / "m")
    before = path.read_bytes()

    def interrupted(arrays, partial, header):
        partial.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(storage, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.save(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_text_in_a_csv_is_never_a_formula(tmp_path):
    made = things()
    for name in ("winit-at", "ordshap"):
        made[name].to_csv(tmp_path / f"{name}.csv")
    winit, order = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("winit-at", "ordshap"))
    assert set(winit["feature"]) == {"'+dose", "pulse", "'@x"} and set(order["id"]) == {"'=cmd()", "é"}
    assert_allclose(winit["value"], made["winit-at"].to_frame()["value"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"F32"', b'"I32"'),
        (b'"shape":[2,5,2]', b'"shape":[5,2,2]'),
        (b"Explanation", b"Explanatiom"),
        (b'format\\": 2', b'format\\": 1'),
        (b"<M8", b"<m8"),
    ],
)
def test_an_edited_header_is_refused(old, new, tmp_path):
    intact = (FORMATS / "2/winit.wx").read_bytes()
    assert old in intact
    (tmp_path / "edited").write_bytes(intact.replace(old, new))
    with pytest.raises(ValueError, match="checksum"):
        wx.load(tmp_path / "edited")


def test_dates_and_text_stay_out_of_the_header(tmp_path):
    """safetensors refuses a header of 100 MB, which a month of hourly dates for 8,000 series would fill."""
    data = as_split(np.zeros((1000, 100, 1)))
    times = np.datetime64("2024-01-01", "us") + np.arange(100_000).reshape(1000, 100) * np.timedelta64(1, "h")
    times[0, -1] = np.datetime64("NaT", "us")
    data = replace(data, times=times, ids=np.array([f"stay é{i}" for i in range(1000)], object))
    wx.Explanation(data=data, meta={}, values=data.x, predictions=data.x).save(tmp_path / "dated.wx")

    header_bytes = int.from_bytes((tmp_path / "dated.wx").read_bytes()[:8], "little")
    assert header_bytes < 3000
    loaded = wx.load(tmp_path / "dated.wx")
    assert_equal(loaded.data.times, times)
    assert loaded.ids.tolist() == data.ids.tolist()


def test_bytes_are_never_read_as_python_objects(tmp_path):
    content = {"bytes": ["|O", [1], "0"]}
    arrays = {"0": np.ones(8, np.uint8)}
    header = {"format": 2, "kind": "Explanation", "content": content}
    header["checksum"] = storage._checksum(header, arrays)
    storage.save_file(arrays, tmp_path / "forged", {"winordx": json.dumps(header)})
    with pytest.raises(ValueError, match="damaged"):
        wx.load(tmp_path / "forged")


def test_what_a_killed_save_left_is_removed_by_a_later_one(tmp_path):
    killed = storage.replacing(tmp_path / "a.wx")
    partial = killed.__enter__()  # and never left, as when the process is killed
    (tmp_path / ".mine.partial").touch()
    os.utime(tmp_path / ".mine.partial", (0, 0))

    storage.write(tmp_path / "b.wx", "example", {})
    assert partial.exists()  # it could be a save in progress
    os.utime(partial.parent, (0, 0))
    storage.write(tmp_path / "b.wx", "example", {})
    assert sorted(path.name for path in tmp_path.iterdir()) == [".mine.partial", "b.wx"]
