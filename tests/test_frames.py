"""Tables in, the same series out, however they are written."""

import io
import sys
import tracemalloc
from contextlib import suppress
from datetime import datetime
from decimal import Decimal

import dateutil.tz
import numpy as np
import pandas as pd
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import winordx as wx

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True, params=["python", "pyarrow"])
def string_storage(request):
    with pd.option_context("mode.string_storage", request.param):
        yield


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
    "strings": lambda t: (t.astype("string"), {}),
    "arrow": lambda t: (t.convert_dtypes(dtype_backend="pyarrow"), {}),
    "decimals": lambda t: (t.assign(dose=[Decimal(str(dose)) for dose in t["dose"]]), {"decimal": ","}),
    "a repeated index": lambda t: (t.set_axis([0] * len(t)), {}),
    "labels with NA and ?": lambda t: (
        t.assign(y=np.where(t["id"].duplicated(), np.resize(["NA", "?"], len(t)), np.where(t["y"], "yes", "no"))),
        {},
    ),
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
            "%d-%m-%y %H:%M",
            "%d/%m/%y %H:%M",
            "%d-%b-%y %H:%M",
            "%a %b %d %H:%M:%S %Y",
            "%Y%m%dT%H%M",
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
        (lambda t: t.assign(ward=["1", "north"] * 24), {}, "Column 'ward' holds 'north' at row 1.*features="),
        (lambda t: t.assign(ward=["north"] * 47 + ["North"]), {}, "'North' at row 47, and elsewhere 'north'"),
        (lambda t: pd.concat([t, t]).assign(note=[f"n{i}" for i in range(96)]), {}, "95 other texts.*categorical="),
        (lambda t: t.assign(y=["home"] * 47 + ["HOME"]), {}, "'HOME' at row 47, and elsewhere 'home'"),
        (lambda t: t.assign(y=t["y"].map({0: "no", 1: "yes"}).mask(t.index == 2, "n")), {}, "'n' at row 2, and nowh"),
        (lambda t: t.assign(y=t["dose"].astype(str).mask(t.index == 3, ">9")), {}, "'>9' at row 3, which is not a n"),
        (lambda t: t.assign(id=t["id"].mask(t.index == 1, '0"00')), {}, "at row 1, and elsewhere '000'"),
        (lambda t: t.assign(t=t["t"].dt.strftime("%y-%m-%d")), {}, "may have the year first"),
        (lambda t: t.assign(t=t["t"].dt.strftime("%y/%m/%d")), {}, "may have the year first"),
        (lambda t: t.assign(t=t["t"].dt.strftime("%Y-%m-%d %H:%M EST")), {}, "abbreviation"),
        (lambda t: t, {"static": ["dose"]}, "'dose' is not static: in id 000 it changes at t 2024-03-12"),
        (lambda t: t, {"static": ["age"]}, "static: the table has no columns named 'age'"),
        (lambda t: t, {"static": ["dose"], "features": ["dose"]}, "must be different columns"),
        (lambda t: t, {"categorical": ["ward"]}, "categorical names 'ward'"),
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


@pytest.mark.parametrize(
    ("texts", "utc"),
    [
        (["2024-01-01 12:00:00 UTC+01:00"], ["2024-01-01 11:00"]),
        (["2024-01-01 12:00 GMT-5"], ["2024-01-01 17:00"]),
        (["1/31/2024 1:00 PM UTC+5:30"], ["2024-01-31 07:30"]),
        (["Mon Jan 01 2024 12:00:00 GMT+0100 (Central European Time)"], ["2024-01-01 11:00"]),
        (["Wed Oct 10 20:19:00 -0300 2018"], ["2018-10-10 23:19"]),
        (["2024-10-27 02:00 GMT+0200", "2024-10-27 02:00 GMT+0100"], ["2024-10-27 00:00", "2024-10-27 01:00"]),
    ],
)
def test_offsets_have_their_usual_sign(texts, utc):
    data = one(texts, range(len(texts)))
    assert_array_equal(data.times[0], np.array(utc, "datetime64[m]"))
    assert data.x.ravel().tolist() == list(range(len(texts)))


def test_days_follow_the_local_calendar_however_the_zone_is_given():
    days = pd.date_range("2024-03-29", periods=5, freq="D", tz="Europe/London")
    for times in (days, days.astype(str), [datetime.fromisoformat(str(day)) for day in days]):
        data = one(times, np.arange(5.0), step="1D")
        assert data.x.ravel().tolist() == [0, 1, 2, 3, 4] and data.measured.all()


def test_a_zone_without_a_name_can_be_shown():
    times = pd.date_range("2024-01-01", periods=3, freq="h", tz=dateutil.tz.tzoffset(None, 3600))
    exp = wx.baselines.Random(wx.models.GRUClassifier(1, hidden=2)).attribute(one(times, [1, 2, 3]))
    assert exp.to_frame()["when"].astype(str).tolist() == times.astype(str).tolist()


@pytest.mark.parametrize("spelling", ["%d.%m.%y", "%d/%m/%y", "%d-%m-%y"])
@pytest.mark.parametrize("frequency", ["D", "B", "W", "ME"])
def test_short_years_at_the_end_are_read_and_at_the_start_never_misread(spelling, frequency):
    days = pd.date_range("2021-01-13", periods=30, freq=frequency)
    assert_array_equal(one(days.strftime(spelling), range(30), step="1D").times[0, [0, -1]], days[[0, -1]])
    with pytest.raises(ValueError, match="may have the year first"):
        one(days.strftime(spelling.replace("%d", "%Y").replace("%y", "%d").lower()), range(30))


@pytest.mark.parametrize(
    "hours",
    [
        [*range(8, 24), *range(8)],
        [*range(7, -1, -1), *range(23, 7, -1)],
        [0, 23, 1, 22],
        [10, 11, 12, 1, 2],
        [20, 8, 20],
    ],
)
def test_a_clock_that_goes_round_is_refused(hours):
    with pytest.raises(ValueError, match="clock seems to have gone round"):
        one([f"{hour:02}:00" for hour in hours], range(len(hours)))


@pytest.mark.parametrize("hours", [range(24), range(23, -1, -1), range(8, 40), [8, 21], [10, 11, 9]])
def test_a_clock_that_does_not_is_read(hours):
    table = pd.DataFrame({"id": 1, "t": [f"{hour:02}:00" for hour in hours], "a": hours, "b": 0})
    assert read(table, label=None).x[0, :, 0].tolist() == sorted(hours)
    long = read(table.melt(["id", "t"]), label=None, variable="variable", value="value")
    assert long.x[0, :, 0].tolist() == sorted(hours)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_units_change_nothing(unit):
    table = wide().assign(t=lambda t: t["t"].dt.day * 0.3, constant=0.1)
    scaled = table.assign(t=table["t"] * unit, dose=table["dose"] * unit, constant=0.1 * unit)
    expected = read(table, standardise=True, step=0.3)
    data = read(scaled, standardise=True, step=0.3 * unit)
    assert_allclose(data.x, expected.x, atol=1e-6)
    assert_allclose(data.times, expected.times * unit)
    assert_allclose(data.x[data.real].std(0), [1, 1, 0], atol=1e-6)


def test_what_may_be_meant_is_read_with_a_warning():
    with pytest.warns(UserWarning, match="'y' changes within only 1 of 12 series, such as 000"):
        assert read(wide().assign(y=lambda t: t["y"].mask(t.index == 2, 1))).y.ndim == 2
    with pytest.warns(UserWarning, match="'12%' at row 0, which is read as one of 2 categories"):
        assert one([0, 1], ["12%", "15%"]).x.ravel().tolist() == [0, 1]
    with pytest.warns(UserWarning, match="kept apart"):
        assert read(wide().assign(id=lambda t: t["id"].replace({"000": "ab", "001": "AB"}))).lengths.size == 12


def patients():
    rows = [
        ("a", 0, 70, None, 3, 64, "f"),
        ("a", 1, 80, "ward", 3, None, None),
        ("a", 2, 90, None, 1, 64, "f"),
        ("b", 0, 60, "ICU", 7, 40, None),
    ]
    return pd.DataFrame(rows, columns=["id", "t", "pulse", "place", "bed", "age", "sex"])


@pytest.mark.parametrize("form", ["wide", "long", "long, with static columns"])
def test_categories_and_static_inputs(form):
    table = patients().astype(object)
    options = {"id": "id", "time": "t", "static": ["age", "sex"], "categorical": ["bed"], "test_fraction": None}
    if form != "wide":
        table = table.melt(["id", "t"] if form == "long" else ["id", "t", "age", "sex"])
        options |= {"variable": "variable", "value": "value", "features": ["pulse", "place", "bed"]}
    data = wx.datasets.from_frame(table, standardise=True, **options)
    assert data.feature_names == ("pulse", "place", "bed")
    assert data.categories == {"place": ("ICU", "ward", "(unknown)"), "bed": (*"01234567",), "sex": ("f", "(unknown)")}
    assert data.test.x[data.test.real][:, 1:].tolist() == [[2, 3], [1, 3], [1, 1], [0, 7]]
    assert_allclose(data.test.x[data.test.real][:, 0].std(), 1, rtol=1e-6)
    assert {name: values.tolist() for name, values in data.extras(data.test[::-1]).items()} == {
        "age": [40, 64],
        "sex": [1, 0],
    }


def test_codes_are_never_averaged():
    assert one([0.1, 0.2, 1.5], [3, 1, 3], step=1, categorical=["v"], repeated="mean").x.ravel().tolist() == [1, 3]
    with pytest.raises(ValueError, match="repeated='first'"):
        one([0, 0], [3, 1], categorical=["v"], repeated="mean")
    assert one([0, 1], pd.Categorical(["low", "high"], ["low", "high"])).x.ravel().tolist() == [0, 1]


def test_a_missing_static_number_takes_the_training_mean():
    table = wide().assign(age=lambda t: t["id"].astype(int).mask(t["id"] == "003") ** 2)
    with pytest.warns(UserWarning, match="1 of 12 series have no 'age', such as 003"):
        data = wx.datasets.from_frame(table, id="id", time="t", static=["age"])
    part = data.train if "003" in data.train.ids else data.test
    expected = np.mean([int(name) ** 2 for name in data.train.ids if name != "003"])
    assert_allclose(data.extras(part[part.ids == "003"])["age"], [expected])


def test_a_data_set_shows_its_names_as_text():
    table = patients().rename(columns={"pulse": "<b>pulse</b>", "age": "<i>age"})
    page = wx.datasets.from_frame(table, id="id", time="t", static=["<i>age"])._repr_html_()
    assert "&lt;b&gt;pulse" in page and "&lt;i&gt;age" in page and "<i>" not in page


def test_memory_is_linear_in_the_rows_of_a_long_table():
    def peak(variables):
        index = pd.MultiIndex.from_product([range(50), range(20), range(variables)], names=["id", "t", "name"])
        table = index.to_frame(index=False).assign(value=1.0)
        tracemalloc.start()
        read(table, label=None, variable="name", value="value")
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(50) < 12 * peak(5)


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as batch systems on Linux do")
@pytest.mark.parametrize(("last", "error"), [(10**8, "GB of memory is free"), (10**12, "more than the limit")])
def test_a_table_that_is_too_large_is_refused_under_a_memory_cap(last, error):
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**30, before[1]))
    try:
        with pytest.raises(ValueError, match=f"{error}.*longer step="):
            one([0, last], [1, 2], step=1)
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


@pytest.mark.parametrize("features", [1, 6])
@pytest.mark.parametrize(
    "options", [{}, {"standardise": True, "test_fraction": None}, {"window": 50}, {"window": 3, "test_fraction": None}]
)
def test_the_check_of_size_counts_all_the_memory_that_is_taken(features, options, monkeypatch):
    asked = []
    monkeypatch.setattr("winordx.tables.times.require_memory", lambda needed, *_: asked.append(needed))
    times = pd.to_datetime(["2024-01-01", "2024-01-15"] * 5).tz_localize("Europe/Berlin")
    table = pd.DataFrame({"id": np.arange(10) // 2, "t": times, "y": [0, 1] * 5} | dict.fromkeys(range(features), 1.0))
    tracemalloc.start()
    wx.datasets.from_frame(table, id="id", time="t", label="y", step="1min", **options)
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert asked[0] / 4 < most < asked[0]


def event_log(seed):
    rng = np.random.default_rng(seed)
    log = pd.DataFrame({"id": np.sort(rng.integers(3, size=40)), "t": np.arange(40) // 3})
    return log.assign(activity=rng.choice(["open", "retry"], 40), cost=rng.integers(2, size=40))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("direction", [1, -1])
def test_every_event_can_be_kept_in_its_order(seed, direction):
    log = event_log(seed)
    data = read(log[::direction], label=None, repeated="keep")
    assert_array_equal(data.x[data.real], np.stack([log["activity"] == "retry", log["cost"]], 1))
    assert_array_equal(data.times[data.real], log["t"])


@pytest.mark.parametrize("form", ["wide", "with an amount", "long"])
def test_an_event_that_is_logged_twice_is_not_dropped(form):
    log = pd.DataFrame({"id": 1, "t": [0, 1, 1, 2], "activity": ["open", "retry", "retry ", "close"]})
    options = {"label": None}
    if form == "with an amount":
        log["cost"] = [1, 5, 5, 2]
    if form == "long":
        log, options = log.melt(["id", "t"]), options | {"variable": "variable", "value": "value"}
    with pytest.raises(ValueError, match=r"at row 2, in a row that repeats.*repeated='keep'"):
        read(log, **options)
    assert read(log, repeated="keep", **options).x[0, :, 0].tolist() == [1, 2, 2, 0]
    assert read(log, repeated="first", **options).x[0, :, 0].tolist() == [1, 2, 0]


def test_rows_of_one_time_that_are_no_events():
    with pytest.warns(UserWarning, match="at row 2, in a row that repeats.*read as one"):
        assert one([0, 1, 1], [3, 5, 5]).x.ravel().tolist() == [3, 5]
    halves = pd.DataFrame({"id": 1, "t": 0, "place": "ICU", "pulse": [70, None], "dose": [None, 2]})
    assert read(halves, label=None).x.tolist() == [[[0, 70, 2]]]
    with pytest.raises(ValueError, match="Leave one out"):
        one([0, 1], [3, 5], repeated="keep", step=1)


MONTHS = pd.date_range("2019-08-01", periods=8, freq="MS")
DAYS = pd.date_range("2024-01-29", periods=6)
NUMBERS_THAT_ARE_DATES = {
    "month.year": MONTHS.strftime("%m.%Y"),
    "month.year, as pandas reads it": MONTHS.strftime("%m.%Y").astype(float),
    "month,year": MONTHS.strftime("%m,%Y"),
    "month.yy": MONTHS.strftime("%m.%y"),
    "mmyyyy": MONTHS.strftime("%m%Y").astype(int),
    "year.month": [f"{month.year}.{month.month}" for month in MONTHS],
    "year.week": ["2023.8", "2023.9", "2023.10", "2023.13"],
    "week.year": ["51.2023", "52.2023", "1.2024"],
    "day.month": DAYS.strftime("%d.%m"),
    "ddmmyy": DAYS.strftime("%d%m%y"),
    "ddmmyyyy, as pandas reads it": DAYS.strftime("%d%m%Y").astype(int),
    "mmddyyyy": ["12302023", "12312023", "01012024"],
}


@pytest.mark.parametrize("layout", NUMBERS_THAT_ARE_DATES)
def test_dates_are_not_sorted_as_numbers(layout):
    times = NUMBERS_THAT_ARE_DATES[layout]
    with pytest.raises(ValueError, match=r"may be a number or .* in different orders"):
        one(times, range(len(times)))


@pytest.mark.filterwarnings("ignore:The times are unevenly spaced")
@pytest.mark.parametrize(
    "times",
    [np.arange(1, 60) / 4, np.arange(10, 99) / 10, 2020 + np.arange(30) / 12, range(10101, 10109), [2023.09, 2023.1]],
)
def test_plain_numbers_stay_numbers(times):
    order = np.random.default_rng(0).permutation(len(times))
    assert_array_equal(one(np.array(times)[order], order).times[0], times)


@pytest.mark.filterwarnings("ignore:The times are unevenly spaced")
def test_a_short_leading_year_never_reorders_the_rows():
    rng = np.random.default_rng(0)
    for _ in range(150):
        days = np.sort(rng.choice(rng.choice([20, 400, 3000]), rng.integers(3, 7), replace=False))
        dates = pd.Timestamp("2016-01-01") + pd.to_timedelta(days + rng.integers(1000), "D")
        with suppress(ValueError):
            assert one(dates.strftime("%y/%m/%d"), days).x.ravel().tolist() == days.tolist()


def test_a_single_day_with_a_short_year_is_asked_about():
    times = ["24/01/15 09:00", "24/01/15 10:00"]
    with pytest.raises(ValueError, match="may have the year first"):
        one(times, [1, 2])
    assert one(times, [1, 2], dayfirst=True).times[0, 0] == np.datetime64("2015-01-24T09:00")


def test_digits_and_serials_are_resampled_as_dates():
    assert_array_equal(one(DAYS.strftime("%Y%m%d").astype(int), range(6), step="1D").times[0], DAYS)
    hours = pd.date_range("2024-01-01", periods=30, freq="h")
    data = one([f"{45292 + hour / 24:.5f}" for hour in range(30)], range(30), step="1h")
    assert_array_equal(data.times[0], hours)
    assert data.x.ravel().tolist() == list(range(30))
    with pytest.raises(ValueError, match="spreadsheet's serials"):
        one([45292, 45293], [1, 2], step="1D")


@pytest.mark.parametrize("dtype", [object, "category"])
@pytest.mark.parametrize("role", ["feature", "static", "label"])
@pytest.mark.parametrize("pair", [("a b", " a\u00a0 b"), (41401, "41401.00"), ("-1", "-1.0"), ("12,000", "12000")])
def test_spellings_of_one_category_share_a_code(pair, role, dtype):
    table = pd.DataFrame({"id": range(3), "t": 0, "v": 1.5, "c": pd.Series([*pair, "other"], dtype=dtype)})
    options = {"feature": {}, "static": {"static": ["c"]}, "label": {"label": "c"}}[role]
    data = wx.datasets.from_frame(table, id="id", time="t", categorical=["c"], test_fraction=None, **options)
    codes = {"feature": data.test.x[:, 0, -1], "static": data.extras(data.test).get("c"), "label": data.test.y}[role]
    names = data.test.classes if role == "label" else data.categories["c"]
    assert codes[0] == codes[1] != codes[2]
    assert len(names) == 2 and names[int(codes[2])] == "other"


@pytest.mark.parametrize("dtype", [object, "category"])
@pytest.mark.parametrize(("pair", "count"), [(("0389", "389"), 2), (("ICU", "icu"), 2), (("2.5", "2.50"), 1)])
def test_spellings_that_may_differ_are_both_named(pair, count, dtype):
    with pytest.warns(UserWarning) as caught:
        data = one([0, 1], pd.Series(pair, dtype=dtype), categorical=["v"])
    assert len(np.unique(data.x)) == count
    assert all(repr(text) in str(caught[0].message) for text in pair)


def recording(steps):
    rng = np.random.default_rng(steps)
    table = pd.DataFrame({"t": pd.date_range("2015-02-04", periods=steps, freq="min"), "y": np.arange(steps) // 7 % 2})
    return table.assign(light=np.where(np.arange(steps) % 4 == 2, np.nan, rng.normal(size=steps).cumsum()), floor=3)


@pytest.mark.parametrize(("steps", "window"), [(100, 10), (103, 10), (41, 1), (30, 29)])
def test_a_recording_is_cut_into_windows_and_tested_on_its_end(steps, window):
    table = recording(steps)
    options = {"time": "t", "label": "y", "static": ["floor"], "window": window, "standardise": True}
    data = wx.datasets.from_frame(table.sample(frac=1, random_state=0), **options)

    def joined(field):
        return np.concatenate([getattr(part, field)[part.real] for part in (data.train, data.test)]).ravel()

    assert (data.train.lengths == window).all()
    assert abs(data.test.lengths.sum() - steps / 5) <= window / 2
    assert_array_equal(joined("times"), table["t"])
    assert_array_equal(joined("y"), table["y"])
    assert_array_equal(joined("measured"), table["light"].notna())
    light = table["light"].ffill().to_numpy()
    seen = light[: data.train.lengths.sum()]
    assert_allclose(joined("x"), (light - seen.mean()) / seen.std(), atol=1e-5)
    assert not data.test.x[~data.test.real].any()
    assert data.extras(data.test)["floor"].tolist() == [3] * len(data.test)


def test_the_windows_of_one_id_stay_on_one_side():
    table = wide().assign(age=lambda t: t["id"].astype(int))
    data = wx.datasets.from_frame(table, id="id", time="t", label="y", static=["age"], window=2)
    assert not set(data.train.subjects) & set(data.test.subjects)
    for part in (data.train, data.test):
        rows = table[table["id"].isin(part.subjects)]
        assert_array_equal(part.x[part.real], rows[["dose", "pulse"]])
        assert_array_equal(part.y, part.subjects.astype(int) % 2)
        assert_array_equal(data.extras(part)["age"], part.subjects.astype(int))


def test_one_series_cannot_be_divided():
    with pytest.raises(ValueError, match=r"Without id= the table is one series.*window="):
        wx.datasets.from_frame(recording(20), time="t")
    assert wx.datasets.from_frame(recording(20), time="t", test_fraction=None).test.lengths.tolist() == [20]


def test_a_file_split_by_spaces_as_pandas_reads_it():
    text = "1 1 -0.0007 518.67  \n1 2 0.0019 518.5  \n"
    table = pd.read_csv(io.StringIO(text), sep=" ", header=None)
    assert read(table, id=0, time=1, label=None).x.tolist() == [[[-0.0007, 518.67], [0.0019, 518.5]]]
    with pytest.raises(ValueError, match="seems to have no header"):
        read(pd.read_csv(io.StringIO(text), sep=r"\s+"))
    with pytest.raises(ValueError, match="split by spaces"):
        read(pd.read_csv(io.StringIO(text)))
