"""Tables in, the same series out, however they are written."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import winordx as wx
from winordx.cli import commands as cli


def wide():
    rng, lengths = np.random.default_rng(0), [5, 3, 4] * 4
    table = pd.DataFrame(
        [(f"{s:03}", t, s % 2) for s, n in enumerate(lengths) for t in range(n)], columns=["id", "t", "y"]
    )
    table["t"] = pd.Timestamp("2024-03-11 09:00") + pd.to_timedelta(table["t"], "D")
    return table.assign(dose=rng.normal(1000, 500, len(table)).round(2), pulse=rng.integers(50, 99, len(table)))


def read(table, **options):
    return wx.datasets.from_frame(
        table, **{"id": "id", "time": "t", "label": "y", "test_fraction": None} | options
    ).test


def test_a_wide_table():
    table, data = wide(), read(wide())
    for s, (id_, rows) in enumerate(table.groupby("id")):
        assert (data.ids[s], data.lengths[s], data.y[s]) == (id_, len(rows), s % 2)
        assert_array_equal(data.x[s, : len(rows)], rows[["dose", "pulse"]])
        assert_array_equal(data.times[s, : len(rows)], rows["t"])


FORMS = {
    "shuffled": lambda t: (t.sample(frac=1, random_state=0), {}),
    "long": lambda t: (t.melt(["id", "t", "y"]).iloc[::-1], {"variable": "variable", "value": "value"}),
    "indexed": lambda t: (t.set_index(["id", "t"]), {}),
    "indexed by time": lambda t: (t.set_index("t"), {}),
    "all text": lambda t: (t.astype(str), {}),
    "objects": lambda t: (t.astype(object), {}),
    "nullable": lambda t: (t.convert_dtypes(), {}),
    "categories": lambda t: (t.astype({"id": "category", "pulse": "category", "t": "category"}), {}),
    "thousands": lambda t: (t.assign(dose=t["dose"].map("{:,.2f}".format)), {}),
    "decimal commas": lambda t: (
        t.assign(dose=t["dose"].map(lambda v: f"{v:_.2f}".replace(".", ",").replace("_", "."))),
        {},
    ),
    "every row twice": lambda t: (pd.concat([t, t]), {}),
    "labels in words, on one row": lambda t: (
        t.assign(y=t["y"].map(["no", "yes"].__getitem__).mask(t["id"].duplicated())),
        {},
    ),
    **{
        spelling: lambda t, spelling=spelling: (t.assign(t=t["t"].dt.strftime(spelling)), {})
        for spelling in [
            "%d/%m/%Y %H:%M",
            "%m/%d/%y %I:%M %p",
            "%d.%m.%Y %H:%M:%S",
            "%d %b %Y %H:%M",
            "%B %d, %Y %H:%M",
            "%Y/%m/%d %H:%M",
        ]
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_it(form):
    table, options = FORMS[form](wide())
    before, found, expected = table.copy(), read(table, **options), read(wide())
    for name in ("x", "y", "ids", "lengths", "times", "feature_names"):
        assert_array_equal(getattr(found, name), getattr(expected, name))
    pd.testing.assert_frame_equal(table, before)


def one(times, values, **options):
    return read(pd.DataFrame({"id": 1, "t": times, "v": values}), label=None, **options)


@pytest.mark.parametrize("zone", [None, "Europe/Berlin", "Asia/Kolkata"])
@pytest.mark.parametrize("step", ["1h", "1D"])
def test_resampling_agrees_with_pandas_across_a_change_of_the_clocks(zone, step):
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2024-10-25", tz=zone) + pd.to_timedelta(rng.choice(6000, 150, replace=False), "min")
    values = pd.Series(rng.normal(size=150), times)
    data, expected = one(times, values.to_numpy(), step=step), values.resample(step).mean()
    assert_allclose(data.x[0, :, 0], expected.ffill())
    assert_array_equal(data.measured[0, :, 0], expected.notna())
    exp = wx.baselines.Random(wx.models.GRUClassifier(1, hidden=2)).attribute(data)
    assert exp.to_frame()["when"].tolist() == expected.index.tolist()


def test_gaps():
    assert one([0.1, 0.3, 0.6], [1, 2, 3], step=0.1).x.ravel().tolist() == [1, 1, 2, 2, 2, 3]
    assert_array_equal(one([0, 1, 2], ["", "4", "n/a"], fill=None).x.ravel(), [np.nan, 4, np.nan])
    assert one(["9:00", "10:00", "11:00"], [None, 2, 5]).x.ravel().tolist() == [3.5, 2, 5]
    assert one(["10", "9", "11"], [1, 2, 3]).x.ravel().tolist() == [2, 1, 3]
    assert one(["2024-01-01T01:30+02:00", "2024-01-01T00:00Z"], [1, 2]).x.ravel().tolist() == [1, 2]
    with pytest.warns(UserWarning, match="unevenly spaced.*step="):
        assert one([0, 1, 5], [1, 2, 3]).lengths == [3]


def test_scaling_uses_the_training_part_and_results_keep_the_originals():
    data = wx.datasets.from_frame(wide(), id="id", time="t", label="y", standardise=True)
    known = data.train.raw[data.train.real]
    assert_allclose(
        data.test.x[data.test.real], (data.test.raw[data.test.real] - known.mean(0)) / known.std(0), atol=1e-5
    )
    model = wx.models.GRUClassifier(2, hidden=4)
    exp = wx.WinIT(model, generator="carry").attribute(data.test)
    merged = exp.to_frame().query("feature == 'dose'").merge(wide(), left_on=["id", "when"], right_on=["id", "t"])
    assert len(merged) == data.test.lengths.sum() and (merged["value"] == merged["dose"]).all()
    assert exp.plot(0).axes[-1].get_xticklabels()[0].get_text() == "2024-03-11\n09:00"
    assert wx.OrdShap(model, baseline=0.0).attribute(data.test[0]).players["label"][0] == "2024-03-11 09:00"


@pytest.mark.parametrize(
    ("change", "options", "error"),
    [
        (
            lambda t: pd.concat([t, t[2:3].assign(pulse=1)]),
            {},
            "id 000 has different values of 'pulse' at t 2024-03-13",
        ),
        (lambda t: t.assign(ward="north"), {}, "Column 'ward' holds 'north' at row 0.*features="),
        (lambda t: t.assign(dose=["1,5", "2.5"] * 24), {}, "points and commas are mixed"),
        (lambda t: t.assign(dose=np.inf), {}, "not finite"),
        (lambda t: t.assign(dose=np.nan), {}, "'dose' has no values"),
        (lambda t: t.assign(id=t["id"].mask(t.index == 7)), {}, "at row 7, where an id is needed"),
        (lambda t: t.assign(t=t["t"].mask(t.index == 7)), {}, "at row 7, where a time is needed"),
        (lambda t: t.assign(y=t["y"].mask(t["id"] == "004")), {}, "Series 004 has no 'y'"),
        (lambda t: t[t["t"].dt.day < 13].assign(t=lambda t: t["t"].dt.strftime("%d/%m/%Y")), {}, "dayfirst="),
        (lambda t: t.assign(t=t["t"].dt.strftime("%d %b")), {}, "not a time"),
        (lambda t: t, {"time": "when"}, "no columns named 'when'"),
        (lambda t: t, {"step": 1}, "fixed length of time"),
        (lambda t: t, {"step": "1MS"}, "fixed length of time"),
        (lambda t: t, {"step": "1ms"}, "too many"),
        (lambda t: t[:0], {}, "has 0 rows"),
    ],
)
def test_what_cannot_be_read_is_named(change, options, error):
    with pytest.raises(ValueError, match=error):
        read(change(wide()), **options)


FILES = {
    "european": lambda t: t.to_csv(sep=";", decimal=",", index=False, date_format="%d.%m.%Y %H:%M").encode("utf-8-sig"),
    "titled": lambda t: ("Ward 4, March\n\n" + t.to_csv(lineterminator="\r\n") + ",,,,,\r\n\r\n").encode(),
    "unicode text": lambda t: t.to_csv(sep="\t", index=False).encode("utf-16"),
    "sep line": lambda t: ("sep=;\n" + t.to_csv(sep=";", index=False, quoting=1)).encode(),
}


def command(path, *options):
    return cli.main(
        ["explain", str(path), "--id", "id", "--time", "t", "--label", "y", "--out", str(path.parent / "out"), *options]
    )


@pytest.mark.parametrize("form", FILES)
def test_files_as_spreadsheets_save_them(form, tmp_path, monkeypatch):
    found = []
    monkeypatch.setattr(cli, "explain_table", lambda data, *_: found.append(data.test))
    (tmp_path / "plain.csv").write_text(wide().to_csv(index=False))
    (tmp_path / "other.csv").write_bytes(FILES[form](wide()))
    assert command(tmp_path / "plain.csv") == command(tmp_path / "other.csv") == 0
    for name in ("x", "y", "ids", "times", "feature_names"):
        assert_array_equal(*(getattr(data, name) for data in found))


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (b"id,t,y,v\n1,1,0,2,5\n", "Line 2 of"),
        (b"id;t;y;v\n1;1;0;1.500\n", "'1.500' at line 2, which may be thousands or a fraction. Pass --decimal '.'"),
        (b"id,t,y,v\n1,01/02/2024,0,2\n", "--dayfirst True"),
        (b"id,t,y,temp \xb0C\n", "--encoding cp1252"),
        (b"", "has no column 'id'"),
    ],
)
def test_files_that_cannot_be_read(text, error, tmp_path, capsys):
    (tmp_path / "bad.csv").write_bytes(text)
    assert command(tmp_path / "bad.csv") == 2 and error in capsys.readouterr().err


def test_the_command_learns_and_explains_a_table(tmp_path, capsys):
    rng = np.random.default_rng(0)
    x, y = rng.normal([70, 120], 3, (60, 8, 2)), np.arange(60) % 2
    x[:, 5, 0] += 40 * y
    rows = [(f"p{s}", t, ["well", "worse"][y[s]], *x[s, t]) for s in range(60) for t in range(8)]
    pd.DataFrame(rows, columns=["id", "t", "y", "pulse", "pressure"]).to_csv(tmp_path / "ward.csv", index=False)
    assert (
        command(tmp_path / "ward.csv") == 0 and "12 held-out series the model has AUC 1.000" in capsys.readouterr().out
    )
    scores = pd.read_csv(tmp_path / "out/scores.csv")
    assert len(scores) == x.size and scores.groupby(["feature", "time"])["score"].mean().idxmax() == ("pulse", 5)
    assert "pulse spiked to" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
