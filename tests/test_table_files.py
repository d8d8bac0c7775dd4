"""Files in, the clean result or a message out. `WINORDX_FUZZ=20000` runs the fuzz at length."""

import csv
import io
import os
import sys
import warnings
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import winordx as wx
from winordx.cli import main
from winordx.cli import table as command

FUZZ_CASES = int(os.environ.get("WINORDX_FUZZ", "60"))


@pytest.fixture(params=["python", "pyarrow"])
def read(request, tmp_path, monkeypatch):
    """A function from a file's bytes to what `winordx explain` would train on, with either way of storing strings."""
    datasets = []
    monkeypatch.setattr(command, "explain_table", lambda data, *_, **__: datasets.append(data))

    def read(content, **options):
        (tmp_path / "table").write_bytes(content)
        command.explain(str(tmp_path / "table"), id="id", time="t", label="y", out=str(tmp_path), **options)
        return datasets.pop()

    with pd.option_context("mode.string_storage", request.param), warnings.catch_warnings():
        warnings.simplefilter("error")
        yield read


def ward():
    rng = np.random.default_rng(0)
    table = pd.MultiIndex.from_product([range(5, 17), range(4)], names=["id", "t"]).to_frame(index=False)
    return table.assign(
        t=pd.Timestamp("2024-03-11 09:00") + pd.to_timedelta(table["t"], "D"),
        y=np.where(table["id"] % 2, "died", "home"),
        place=rng.choice(["Süd", "North"], len(table)),
        age=table["id"] * 5,
        dose=np.where(table.index % 7 == 3, np.nan, rng.normal(1000, 500, len(table)).round(2)),
    )


def workbook(sheets, **options):
    file = io.BytesIO()
    with pd.ExcelWriter(file, engine="openpyxl") as writer:
        for title, table in sheets.items():
            table.to_excel(writer, sheet_name=title, **options)
    return file.getvalue()


FILES = {
    "european": lambda t: t.to_csv(sep=";", decimal=",", index=False, date_format="%d.%m.%Y %H:%M").encode("utf-8-sig"),
    "titled": lambda t: ("Ward 4, March\n\n" + t.to_csv(lineterminator="\r\n") + ",,,,,\r\n\r\n").encode(),
    "shuffled, with row numbers": lambda t: t.sample(frac=1, random_state=0).to_csv().encode(),
    "tabs": lambda t: t.to_csv(sep="\t", index=False).encode(),
    "sep line": lambda t: ("sep=;\n" + t.to_csv(sep=";", index=False, quoting=1)).encode(),
    "from R": lambda t: t.set_axis(t.index + 1).to_csv(na_rep="NA", quoting=csv.QUOTE_NONNUMERIC).encode(),
    "from R, with row names": lambda t: t.to_csv(index_label=False, quoting=csv.QUOTE_ALL).encode(),
    "from R, split by spaces": lambda t: t.to_csv(sep=" ", index_label=False, quoting=csv.QUOTE_ALL).encode(),
    "aligned by spaces": lambda t: (
        t.assign(t=t["t"].dt.strftime("%Y-%m-%dT%H:%M")).to_string(index=False).replace("\n", "  \n").encode()
    ),
    "workbook": lambda t: workbook({"data": t}, index=False),
    "workbook with notes": lambda t: workbook({"notes": t[["age"]][:2], "data": t}, startrow=2, startcol=1),
    "parquet": lambda t: t.to_parquet(),
    "parquet with an index": lambda t: t.astype({"place": "category"}).set_index(["id", "t"]).to_parquet(),
}


@pytest.mark.parametrize("form", FILES)
def test_files_as_programs_save_them(form, read):
    expected = read(ward().to_csv(index=False).encode(), static="age", categorical="place")
    data = read(FILES[form](ward()), static="age", categorical="place")
    for field in ("x", "y", "ids", "times", "feature_names", "classes"):
        assert_array_equal(getattr(data.test, field), getattr(expected.test, field))
    assert data.categories == {"place": ("North", "Süd")}
    assert_array_equal(data.extras(data.test)["age"], data.test.ids.astype(int) * 5)


@pytest.mark.parametrize(("written", "named"), [("cp1252", "cp1252"), ("utf-16", "utf-16"), ("utf-8-sig", "utf-8")])
def test_a_named_encoding_is_read(written, named, read):
    data = read(ward().to_csv(sep="\t", index=False).encode(written), encoding=named, categorical="place")
    assert data.categories == {"place": ("North", "Süd")}
    assert_array_equal(data.test.x, read(ward().to_csv(index=False).encode(), categorical="place").test.x)


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (b"id,t,y,v\n1,1,0,2,5\n", "Line 2 of"),
        (b"id,t,y,v,w\n1,1,0,2,70\n\n1,2,0,80\n", "Line 4 of"),
        (b"id,t,y,v\n1,31 Dec 05:00,0,2\n", "not a time like the others"),
        (b"id,t,y,,v\n1,1,0,2,5\n", "has no name, but holds '2' at line 2"),
        (b",id,t,y,v\n64,1,1,0,5\n64,1,2,0,5\n", "has no name, but holds '64' at line 2"),
        (b'id,t,y,v,note\n1,1,0,2,"a\n1,2,0,3,b\n2,1,1,2,c"\n', "quotation mark that runs on to line 4"),
        (b'id,t,y,v,note\n1,1,0,2,"a\n1,2,0,3,b\n', "quotation mark that runs on to line 3"),
        (b"id;t;y;v\n1;1;0;1.500\n", "'1.500' at line 2, which may be thousands or a fraction. Pass --decimal '.'"),
        (b"id,t,y,v\n1,01/02/2024,0,2\n", "--dayfirst True"),
        (
            b"id,t,y,v\n1,1,0,2\n1,2,0,high\n",
            "'high' at line 3, which is not a number. Correct it, name the feature in --cat",
        ),
        (b"id,t,y,temp \xb0C\n", "--encoding cp1252"),
        pytest.param("id\tt\ty\n".encode("utf-16"), "--encoding utf-16", id="unicode text"),
        (b"1 1 -0.0007 518.67  \n1 2 0.0019 518.67  \n", "seems to have no header"),
        (b"p1,2024-01-01,died,north,2.5\n", "seems to have no header"),
        (b"t,id,y,v\n1,7,0,2,5\n2,7,0,3,5\n", "Add the name that the header lacks"),
        (b"id t y v w\n1 1 0 2 70\n1 2 0   80\n", "Line 3 of"),
        (b'"date","Light"\n"1","2015-02-04",426\n', "Its header seems to be ['date', 'Light']"),
        (b"", "has no column 'id'"),
        (b"PK\x03\x04 and no more", "cannot be read as an .xlsx workbook"),
        (b"PAR1\x15 and no more", "cannot be read as Parquet"),
        pytest.param(workbook({"May": ward(), "June": ward()}), "on sheets 'May' and 'June'", id="two sheets"),
    ],
)
def test_files_that_cannot_be_read(content, error, tmp_path, capsys):
    (tmp_path / "bad").write_bytes(content)
    assert run(tmp_path / "bad") == 2
    assert error in capsys.readouterr().err


@pytest.mark.parametrize("usual_end", ["", ","])
def test_a_row_with_an_odd_trailing_separator_is_read_as_it_stands(usual_end, read):
    table = ward().drop(columns="place")
    lines = table.to_csv(index=False).splitlines()
    ends = [usual_end] * len(lines)
    ends[4] = "" if usual_end else ","  # this row ends in a gap
    with pytest.warns(UserWarning, match="Line 5 of .* but most lines have"):
        data = read("".join(f"{line}{end}\n" for line, end in zip(lines, ends)).encode())
    expected = read(table.to_csv(index=False).encode())
    assert_array_equal(data.train.x, expected.train.x)
    assert_array_equal(data.test.x, expected.test.x)


def labelled(labels_of):
    """The ward's file, in which `labels_of(id)` are the labels of a series' four rows."""
    labels = np.concatenate([labels_of(series) for series in range(5, 17)])
    return ward().drop(columns="place").assign(y=labels).to_csv(index=False).encode()


@pytest.mark.parametrize(
    "labels_of",
    [lambda series: [["EU", "NA"][series % 2]] * 4, lambda series: ["NA", "EU", "AS", ["EU", "NA"][series % 2]]],
    ids=["for each series", "for each step"],
)
def test_a_class_may_be_called_na(labels_of, read):
    with pytest.warns(UserWarning, match="holds 'NA' at line 2, which is read as a class"):
        train = read(labelled(labels_of)).train
    for series, codes in zip(train.ids.astype(int), train.y):
        assert_array_equal(np.broadcast_to(np.array(train.classes)[codes], 4), labels_of(series))


def test_na_that_stands_for_no_label_makes_no_class(read):
    with pytest.raises(ValueError, match="Series 5 has no 'y'"):
        read(labelled(lambda series: ["NA"] * 3 + ["NA" if series == 5 else ["home", "died"][series % 2]]))
    with pytest.warns(UserWarning, match="holds 'NA' at line 3, which is read as no label"):
        train = read(labelled(lambda _: ["awake", "NA", "deep", "deep"])).train
    assert (train.classes, train.y[0].tolist()) == (("awake", "deep"), [0, 0, 1, 1])


def test_text_that_no_option_names_is_not_a_feature_in_silence(read):
    with pytest.raises(UserWarning, match="'place' holds text, and the model reads it as categories"):
        read(ward().to_csv().encode())


def test_a_spreadsheet_error_is_not_dropped_in_silence(read):
    table = ward().astype({"dose": object})
    table.loc[1, "dose"] = "#DIV/0!"
    with pytest.raises(UserWarning, match="column 'dose' at row 3"):
        read(workbook({"data": table}, index=False))


DATES = [
    "%Y-%m-%d %H:%M",
    "%Y-%m-%dT%H:%M:%S",
    "%d.%m.%Y %H:%M",
    "%d/%m/%Y %H:%M",
    "%m/%d/%y %I:%M %p",
    "%d %b %Y %H:%M",
]
DOUBTFUL_DATES = ["%y-%m-%d %H:%M", "%Y-%m-%d %H:%M EST", "%d %b %H:%M"]
DAMAGE = {
    "a stray quotation mark": lambda cell, separator: '"' + cell,
    "a closing quotation mark": lambda cell, separator: cell + '"',
    "an extra cell": lambda cell, separator: cell + separator,
    "a lost cell": lambda cell, separator: None,
    "a line break": lambda cell, separator: "\n" + cell,
    "spaces": lambda cell, separator: f" {cell} ",
    "capitals": lambda cell, separator: cell.upper(),
}


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_series(rng):
    """The times, values and labels of some series, with a gap here and there after the first step."""
    shape = (rng.integers(4, 9), rng.integers(3, 6), rng.integers(2, 4))
    values = (rng.normal(size=shape) * 10.0 ** rng.integers(0, 5, shape[2])).round(rng.integers(0, 4))
    values[:, 1:][rng.random(values[:, 1:].shape) < 0.15] = np.nan
    start = pd.Timestamp("2021-01-01") + pd.Timedelta(hours=rng.integers(30_000))
    return pd.date_range(start, periods=shape[1], freq=pick(rng, ["D", "7D", "36h"])), values, np.arange(shape[0]) % 2


def random_rows(rng, times, values, labels, separator, is_long):
    """The header and the rows, in a random style."""
    marks = str.maketrans("_.", pick(rng, [",.", ".,", " ,", "'."]))
    grouping = pick(rng, ["", "_"])
    gap = pick(rng, ["", "NA", "n/a", "NaN"])
    dates = times.strftime(pick(rng, DATES if rng.random() < 0.9 else DOUBTFUL_DATES))
    names = ["dose", "pulse", "weight"][: values.shape[2]]
    rows = []
    for series, step in np.ndindex(values.shape[:2]):
        cells = [gap if np.isnan(v) else format(v, grouping).translate(marks) for v in values[series, step].tolist()]
        start = [str(series + 10), dates[step], ["died", "home"][labels[series]]]
        rows += [[*start, *pair] for pair in zip(names, cells)] if is_long else [[*start, *cells]]
    rows = [["id", "t", "y", *(["test", "result"] if is_long else names)], *rng.permutation(rows).tolist()]
    quote_all = rng.random() < 0.2
    return [[f'"{cell}"' if quote_all or separator in cell else cell for cell in row] for row in rows]


def random_file(rng, times, values, labels):
    """A file's bytes, the options that read it, and whether it was damaged."""
    separator = pick(rng, [",", ";", "\t", "|"])
    is_long = rng.random() < 0.3
    rows = random_rows(rng, times, values, labels, separator, is_long)
    damaged_rows = rng.choice(range(1, len(rows)), rng.choice([0, 0, 1, 2]), replace=False)
    for row in damaged_rows:
        column = rng.integers(len(rows[row]))
        rows[row][column] = DAMAGE[pick(rng, list(DAMAGE))](rows[row][column], separator)
    lost_name = rng.random() < 0.05
    if lost_name:
        rows[0][rng.integers(len(rows[0]))] = ""
    end = pick(rng, ["", "", separator]) + pick(rng, ["\n", "\r\n", "\r"])
    lines = [separator.join(cell for cell in row if cell is not None) + end for row in rows]
    text = pick(rng, ["", "Export of ward 4\n\n"]) + "".join(lines)
    options = {"variable": "test", "value": "result"} if is_long else {}
    encoding = pick(rng, ["utf-8", "utf-8-sig", "utf-16"])
    if encoding == "utf-16":
        options["encoding"] = encoding
    return text.encode(encoding), options, lost_name or len(damaged_rows) > 0


def test_fuzz_gives_the_clean_result_or_a_message(read):
    intact_files_read = []
    for seed in range(FUZZ_CASES):
        rng = np.random.default_rng(seed)
        times, values, labels = random_series(rng)
        content, options, is_damaged = random_file(rng, times, values, labels)
        data = None
        try:
            with suppress(ValueError):
                data = read(content, **options)
        except UserWarning as warning:
            assert is_damaged and "but most lines have" in str(warning), seed
        if not is_damaged:
            intact_files_read.append(data is not None)
        if data is None:
            continue
        assert len(data.train) + len(data.test) == len(values) and not data.categories, seed
        for part in (data.train, data.test):
            series = part.ids.astype(int) - 10
            assert_array_equal(np.where(part.measured, part.raw, np.nan), values[series], str(seed))
            assert_array_equal(part.times, np.tile(times, (len(part), 1)), str(seed))
            assert (part.y.tolist(), part.classes) == (labels[series].tolist(), ("died", "home")), seed
    assert np.mean(intact_files_read) > 0.6  # the others have dates or numbers with two readings


def test_fuzz_of_bytes_raises_nothing_but_value_errors(read):
    warnings.simplefilter("ignore", UserWarning)
    typed = np.frombuffer(b'0123456789,;.:-+/"e TZ\n\0', np.uint8)
    outcomes = set()
    for seed in range(FUZZ_CASES):
        rng = np.random.default_rng([seed, 1])
        content, options, _ = random_file(rng, *random_series(rng))
        if seed % 10 == 0:
            content, options = FILES[pick(rng, ["workbook", "parquet"])](ward()), {}
        changed = np.frombuffer(content, np.uint8).copy()
        changed[rng.integers(len(changed), size=2)] = rng.choice(typed, 2)
        try:
            read(changed.tobytes(), step=pick(rng, ["", "1D"]), **options)
            outcomes.add("read")
        except ValueError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def run(path, *options):
    columns = ["--id", "id", "--time", "t", "--label", "y"]
    return main(["explain", str(path), *columns, "--out", str(path.parent / "out"), *options])


def test_the_command_learns_and_explains_a_table(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(command, "explain_table", partial(command.explain_table, epochs=15))
    rng = np.random.default_rng(0)
    x = rng.normal([70, 120], 3, (60, 8, 2))
    y = np.arange(60) % 2
    x[:, 5, 0] += 40 * y
    rows = [(f"p{s}", t, ["well", "worse"][y[s]], *x[s, t]) for s in range(60) for t in range(8)]
    pd.DataFrame(rows, columns=["id", "t", "y", "pulse", "pressure"]).to_csv(tmp_path / "ward.csv", index=False)
    assert run(tmp_path / "ward.csv") == 0
    assert "12 held-out series the model has AUC 1.000" in capsys.readouterr().out
    scores = pd.read_csv(tmp_path / "out/scores.csv")
    assert len(scores) == x.size and scores.groupby(["feature", "time"])["score"].mean().idxmax() == ("pulse", 5)
    assert "pulse spiked to" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_the_command_explains_a_quantity_by_categories_and_static_inputs(tmp_path, capsys):
    rng = np.random.default_rng(0)
    table = pd.MultiIndex.from_product([range(100), range(3)], names=["id", "t"]).to_frame(index=False)
    table["ward"] = rng.integers(1, 4, 300)
    table["plan"] = rng.choice(["basic", "premium"], 100).repeat(3)
    table["age"] = rng.integers(20, 90, 100).repeat(3)
    last_ward = table.groupby("id")["ward"].transform("last")
    table["y"] = 2 * table["age"] + 300 * (last_ward == 2) + 200 * (table["plan"] == "premium")
    table.to_parquet(tmp_path / "stays.parquet")
    assert run(tmp_path / "stays.parquet", "--static", "age,plan", "--categorical", "ward") == 0
    printed = capsys.readouterr().out
    assert "the model is a regression" in printed and "little better" not in printed

    model = wx.load(tmp_path / "out/model.wx")
    wards = torch.tensor([[1.0, 1, 1], [1, 1, 2], [1, 1, 3]])[..., None]
    costs = model(wards, age=torch.tensor([50] * 3), plan=torch.tensor([1] * 3))[:, -1, 0]
    assert_allclose(costs.detach(), [300, 600, 300], atol=30)

    why = wx.load(tmp_path / "out/contributions.wx")
    rows = table[table["id"] == int(why.ids[0])]
    assert_allclose(why.output[0], rows["y"].iloc[0], atol=40)
    stretches = why.stretches(0).set_index("feature")
    assert stretches.loc["age", "value"] == rows["age"].iloc[0]
    assert_allclose(stretches.loc["age", "contribution"], 2 * (rows["age"].iloc[0] - table["age"].mean()), atol=25)
    assert why.meta["categories"]["plan"] == ["basic", "premium"] and why.sentence(0) in printed


def test_the_command_says_when_the_held_out_series_have_one_class(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(command, "explain_table", partial(command.explain_table, epochs=1))
    ward().assign(y=lambda t: np.where(t["id"] == 5, "died", "home"))[["id", "t", "y", "dose"]].to_csv(
        tmp_path / "a.csv"
    )
    assert run(tmp_path / "a.csv") == 0
    assert "All 2 held-out series are of the class 'home', so the model cannot be scored" in capsys.readouterr().out


@pytest.mark.parametrize("quoting", [csv.QUOTE_NONNUMERIC, csv.QUOTE_MINIMAL])
def test_the_command_explains_one_long_recording(quoting, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(command, "explain_table", partial(command.explain_table, epochs=1))
    dates = pd.date_range("2015-02-04 17:51", periods=123, freq="min")
    room = pd.DataFrame({"date": dates, "Light": np.arange(123.0), "Occupancy": np.arange(123) // 4 % 2})
    room.set_axis((room.index + 140).astype(str)).to_csv(tmp_path / "room.txt", index_label=False, quoting=quoting)
    columns = ["--time", "date", "--label", "Occupancy", "--window", "10"]
    assert main(["explain", str(tmp_path / "room.txt"), *columns, "--out", str(tmp_path)]) == 0
    assert "13 series of up to 10 steps. Features: Light." in capsys.readouterr().out
    scores = pd.read_csv(tmp_path / "scores.csv")
    assert scores["value"].tolist() == [*range(100, 123), *range(100)]  # the held-out windows come first


def stray_date(path):
    table = ward().drop(columns="place").assign(t=lambda t: t.index % 4)
    table.loc[0, "t"] = -100_000
    table.to_csv(path, index=False)


TOO_LARGE = {
    "short cells": lambda path: path.write_text("id,t,y,v\n" + "11,12,1,13\n" * 1_000_000),
    "packed cells": lambda path: pd.DataFrame(0, range(2_000_000), ["id", "t", "y", "v"]).to_parquet(path),
    "a stray date": stray_date,
}


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as batch systems on Linux do")
@pytest.mark.parametrize("cause", TOO_LARGE)
def test_the_command_refuses_what_does_not_fit_under_a_memory_cap(cause, tmp_path, capsys):
    TOO_LARGE[cause](tmp_path / "large")
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**29, before[1]))
    try:
        assert run(tmp_path / "large", "--step", "1") == 2
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)
    assert "GB of memory is free" in capsys.readouterr().err
