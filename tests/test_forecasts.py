"""Forecasts from a table, against closed forms and the model's own calls."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import winordx as wx

CONTEXT, HORIZON, PERIOD = 12, 6, 6
COLUMNS = {"id": "zone", "time": "time", "value": "load", "context": CONTEXT, "horizon": HORIZON, "period": PERIOD}
ALL = {"past": ["wind"], "future": ["heat"], "static": ["size"]}
HOURS = pd.date_range("2024-07-01", periods=100, freq="h")
LAGS = np.array([0.2, 0.1, 0, 0, -0.3, 0.9])  # the oldest first
WEIGHTS = np.random.default_rng(1).normal(size=(CONTEXT, 3, HORIZON))
AHEAD = np.random.default_rng(2).normal(size=(HORIZON, HORIZON))


def table(times=HOURS, zones=("north", "south")):
    rng = np.random.default_rng(0)
    season = np.sin(2 * np.pi * np.arange(len(times)) / PERIOD)
    parts = [
        pd.DataFrame({"zone": zone, "time": times, "size": 1.0 + number}).assign(
            **{name: 10 * (1 + number) + 3 * season + rng.normal(size=len(times)) for name in ("load", "wind", "heat")}
        )
        for number, zone in enumerate(zones)
    ]
    return pd.concat(parts, ignore_index=True)


def cells(df, zone):
    return df[df["zone"] == zone][["load", "wind", "heat"]].to_numpy()


def usual(values, origin):
    """The definition, step by step: (context + horizon, column)."""
    start = origin + 1 - CONTEXT
    before = range(max(0, start - 4 * CONTEXT), start)
    steps = range(start, origin + 1 + HORIZON)
    return np.array([np.nanmean([values[s] for s in before if (s - step) % PERIOD == 0], 0) for step in steps])


def linear(x, future, static):
    return np.einsum("stf,tfh->sh", x, WEIGHTS) + future[..., 0] @ AHEAD + static


def recursive(x):
    values = x[:, :, 0]
    for _ in range(HORIZON):
        values = np.column_stack([values, 1 + values[:, -6:] @ LAGS])
    return values[:, -HORIZON:]


def naive(x):
    return x[:, -PERIOD:, 0]


def forecasts(model=linear, df=None, **options):
    columns = COLUMNS | (ALL if model is linear else {}) | {"inputs": "numpy"}
    return wx.Forecasts(model, table() if df is None else df, **columns | options)


def adds_up(why):
    totals = why.by_player().groupby("series")["contribution"].sum()
    assert_allclose(why.base + totals, why.output, atol=1e-5)


@pytest.mark.parametrize("origin", [80, 30, 17])
def test_a_linear_model_has_its_closed_form(origin):
    df = table()
    why = forecasts(df=df.sample(frac=1, random_state=0)).why(HOURS[origin], ahead=4)
    assert why.ids.tolist() == ["north", "south"]
    for row, zone in enumerate(why.ids):
        values = cells(df, zone)
        real = values[origin + 1 - CONTEXT : origin + 1 + HORIZON]
        distance = real - usual(values, origin)
        assert_allclose(why.signed[row], WEIGHTS[..., 3] * distance[:CONTEXT], atol=1e-9)
        assert_allclose(why.extras["future"][row, :, 0], AHEAD[:, 3] * distance[CONTEXT:, 2], atol=1e-9)
        assert_allclose(why.output[row], linear(real[None, :CONTEXT], real[None, CONTEXT:, 2:], row + 1)[0, 3])
        assert why.actual[row] == values[origin + 4, 0]
    adds_up(why)


def test_nothing_after_the_origin_leaks_in_but_the_known_future():
    df, other = table(), table()
    other.loc[other["time"] > HOURS[80], ["load", "wind"]] = np.nan
    other.loc[other["time"] > HOURS[86], "heat"] = -99
    for ask in (lambda f: f.why(HOURS[80]), lambda f: f.revision(HOURS[82], earlier=HOURS[77], later=HOURS[80])):
        pd.testing.assert_frame_equal(ask(forecasts(df=df)).by_player(), ask(forecasts(df=other)).by_player())


def test_a_seasonal_naive_model_rests_on_one_cell_and_is_never_revised():
    values = cells(table(), "south")
    explainer = forecasts(naive, context=CONTEXT)
    outputs = explainer.horizons(HOURS[70], ids=["south"])
    assert outputs.targets == tuple(f"{step} ahead" for step in range(1, 7))
    for step in range(6):
        expected = np.zeros(CONTEXT)
        expected[6 + step] = values[65 + step, 0] - usual(values, 70)[6 + step, 0]
        assert_allclose(outputs.of(f"{step + 1} ahead").signed[0, :, 0], expected, atol=1e-9)
    why = explainer.revision(HOURS[75], earlier=HOURS[70], later=HOURS[73])
    assert not why.signed.any() and not why.extras["drift"].any()
    assert_array_equal(why.base, why.output)


def test_a_horizon_as_long_as_the_context_is_no_axis_of_time():
    explainer = forecasts(lambda x, future: x[:, -6:, 0] + future[..., 0], context=6, future=["heat"])
    values = cells(table(), "north")
    for why in (explainer.why(HOURS[70], ahead=2), explainer.revision(HOURS[72], earlier=HOURS[68], later=HOURS[70])):
        assert_allclose(why.output[0], values[66, 0] + values[72, 2])


def test_the_revision_of_an_autoregression_is_its_surprises():
    values = cells(table(), "north")[:, :1]
    why = forecasts(recursive).revision(HOURS[76], earlier=HOURS[70], later=HOURS[73], ids="north")
    said = recursive(values[None, 59:71])[0]
    slopes = recursive(np.eye(CONTEXT)[..., None])[:, 2] - recursive(np.zeros((1, CONTEXT, 1)))[0, 2]
    assert_allclose(why.base, said[5])
    assert_allclose(why.output, recursive(values[None, 62:74])[0, 2])
    assert_allclose(why.signed[0, :, 0], [0] * 9 + list(slopes[9:] * (values[71:74, 0] - said[:3])), atol=1e-9)
    assert why.extras["drift"][0] == 0


@pytest.mark.parametrize("players", [None, wx.players.components()])
def test_a_revision_adds_up_with_its_drift(players):
    values = cells(table(), "north")
    why = forecasts().revision(HOURS[76], earlier=HOURS[70], later=HOURS[73], players=players)
    said = linear(values[None, 59:71], values[None, 71:77, 2:], 1)[0]
    profile = usual(values, 73)
    expected = values[62:74].copy()
    expected[9:, 0] = said[:3]
    expected[9:, 1] = values[70, 1] + profile[9:12, 1] - profile[8, 1]
    assert_allclose(why.base[0], said[5])
    assert_allclose(why.extras["drift"][0], linear(expected[None], values[None, 74:80, 2:], 1)[0, 2] - said[5])
    assert_allclose(why.signed[0].sum(0), (WEIGHTS[..., 2] * (values[62:74] - expected)).sum(0), atol=1e-9)
    assert not why.signed[:, :9].any()
    adds_up(why)
    labels = [label.get_text() for label in why.waterfall(0, rows=20).axes[0].get_yticklabels()]
    assert (labels[0], labels[-1]) == ("as forecast at 2024-07-03 22:00", "as forecast at 2024-07-04 01:00")
    assert "drift" in labels


def test_a_revision_over_more_steps_than_the_context():
    values = cells(table(), "north")
    explainer = forecasts(lambda x: x[..., :2].sum((1, 2))[:, None].repeat(6, 1), context=2, past=["wind"], period=None)
    why = explainer.revision([HOURS[75], HOURS[76]], earlier=HOURS[70], later=HOURS[74])
    said = values[69:71, :2].sum()
    assert_allclose(why.base[0], 2 * said)
    assert_allclose(why.signed[0], 2 * (values[73:75, :2] - [said, values[70, 1]]))
    adds_up(why)


def test_quantiles_sums_and_widths():
    def spread(x):
        return naive(x)[..., None] + x[:, -1:, :1] * np.array([-1, 0, 2])

    values = cells(table(), "north")[:, 0]
    explainer = forecasts(spread, quantiles=[0.1, 0.5, 0.9])
    assert_allclose(explainer.why(HOURS[70], ahead=2).output[0], values[66])
    assert_allclose(explainer.why(HOURS[70], ahead=2, quantile=0.9).output[0], values[66] + 2 * values[70])
    total = explainer.why(HOURS[70], ahead=range(1, 7))
    assert_allclose([total.output[0], total.actual[0]], [values[65:71].sum(), values[71:77].sum()])
    width = explainer.horizons(HOURS[70], quantile=(0.1, 0.9)).of("3 ahead")
    assert_allclose(width.output[0], 3 * values[70])
    assert np.flatnonzero(width.signed[0].round(9)).tolist() == [11] and np.isnan(width.actual).all()
    assert "width from the 10% to the 90% quantile of load for 2024-07-04 01:00" in width.sentence(0)
    revised = explainer.revision(HOURS[73], earlier=HOURS[70], later=HOURS[71], quantile=0.9)
    assert_allclose(revised.signed[0].sum(), 2 * (values[71] - values[65]))  # against the earlier median
    for why in (total, width, revised):
        assert why.plot_forecast(0).axes


def test_without_a_period_the_flat_mean_must_be_fair():
    values = cells(table(), "north")[:, 0]
    level = forecasts(lambda x: x.mean(1).repeat(6, 1), period=None).why(HOURS[70])
    assert level.reference[0] == "mean"
    assert_allclose(level.base[0], values[11:59].mean())
    swing = forecasts(lambda x: x.std(1).repeat(6, 1), period=None).why(HOURS[70], ids=["north"], budget=600)
    assert swing.reference[0] == "samples"
    assert_allclose(swing.base[0], values[11:59].reshape(4, 12).std(1).mean())
    adds_up(swing)


def test_a_module_with_embeddings_gets_only_real_codes():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.sky, self.day, self.region = nn.Embedding(2, 1), nn.Embedding(5, 1), nn.Embedding(2, 1)
            self.linear = nn.Linear(CONTEXT, HORIZON)

        def forward(self, x, future, static):
            assert not (future % 1).any()
            codes = self.sky(future[..., 0].long()) + self.day(future[..., 1].long())
            return self.linear(x[..., 0]).tanh() + codes[..., 0] + self.region(static[:, 0].long())

    df = table().assign(day=np.arange(200) % 5, region=lambda df: df["zone"] + "ern")
    df["sky"] = np.where(df["time"] == HOURS[72], "rain", "clear")
    model = Network()
    why = forecasts(model, df, future=["sky", "day"], static=["region"], inputs="auto").why(HOURS[70], ahead=2)
    assert why.meta["estimator"] == "gradients"
    assert_allclose(why.extras["future"][:, 1, 0], (model.sky.weight[1] - model.sky.weight[0]).item(), atol=1e-3)
    assert "rain" in why.stretches(0, rows=40)["value"].tolist()
    assert model.training


CLOCKS = {
    "spring": pd.date_range("2024-03-28 02:00", periods=100, freq="h", tz="Europe/Berlin"),
    "autumn": pd.date_range("2024-10-24 03:00", periods=100, freq="h", tz="Europe/Berlin"),
    "zoned days": pd.date_range("2024-01-20", periods=100, freq="D", tz="America/New_York"),
    "zoned quarter days": pd.date_range("2024-03-14", periods=100, freq="6h").tz_localize("Europe/Berlin"),
    "months": pd.date_range("2010-01-01", periods=100, freq="MS"),
    "month ends": pd.date_range("2010-01-01", periods=100, freq="ME"),
    "quarters": pd.date_range("1990-01-01", periods=100, freq="QS"),
    "weeks": pd.date_range("2020-01-01", periods=100, freq="W-TUE"),
    "business days": pd.bdate_range("2024-01-01", periods=100),
    "whole numbers": pd.Index(np.arange(100) * 5 + 3),
    "fractions": pd.Index(np.arange(100) / 10),
    "durations": pd.to_timedelta(np.arange(100), "min"),
}


@pytest.mark.parametrize("name", CLOCKS)
def test_every_regular_clock_gives_the_same_scores_with_its_own_times(name):
    times = CLOCKS[name]
    why = forecasts(df=table(times)).why(times[70], ahead=3, ids=["south"], budget=400)
    assert_allclose(why.signed, forecasts().why(HOURS[70], ahead=3, ids=["south"], budget=400).signed, atol=1e-9)
    heat = why.to_frame().query("feature == 'heat'")["when"]
    assert_allclose(heat, times[59:77]) if name == "fractions" else assert_array_equal(heat, times[59:77])
    assert why.by_player()["player"].is_unique

    ending = forecasts(naive, table(times[:71])).why(times[70], ahead=6)
    assert (
        ending.sentence(0).split(" at ")[0]
        == forecasts(naive, table(times)).why(times[70], ahead=6).sentence(0).split(" at ")[0]
    )
    assert ending.plot(0).axes


def test_times_as_text_or_periods_and_one_series_by_its_index():
    expected = forecasts(naive).why(HOURS[70], ids=["north"]).signed
    north = table(zones=["north"])
    months = pd.period_range("2010-01", periods=100, freq="M")
    for df, origin in [
        (north.assign(time=HOURS.astype(str)), "2024-07-03 22:00"),
        (north.assign(time=months), months[70]),
        (north.assign(time=CLOCKS["autumn"].astype(str)), "2024-10-27 01:00+02:00"),
        (north.assign(load=north["load"].astype("Float64")).set_index("time"), np.datetime64("2024-07-03T22:00")),
    ]:
        assert_allclose(forecasts(naive, df, id=None).why(origin).signed, expected)


def test_a_gap_before_the_window_is_left_out_of_the_usual_course():
    df = table()
    values = cells(df, "north").copy()
    values[40:43] = np.nan
    why = forecasts(df=df.drop(index=[40, 41, 42])).why(HOURS[70])
    assert_allclose(why.signed[0], WEIGHTS[..., 0] * (values[59:71] - usual(values, 70)[:CONTEXT]), atol=1e-9)


@pytest.mark.parametrize(
    "change, origin, words",
    [
        (lambda df: df.drop(index=165), 70, ["'south'", "2024-07-03 17:00"]),
        (lambda df: df.assign(wind=df["wind"].mask(df.index == 65)), 70, ["'north'", "'wind'", "2024-07-03 17:00"]),
        (lambda df: df.assign(heat=df["heat"].mask(df.index == 173)), 70, ["'south'", "'heat'", "2024-07-04 01:00"]),
        (lambda df: df, 97, ["'north'", "'heat'", "2024-07-05 04:00"]),
        (lambda df: pd.concat([df, df[110:111]]), 70, ["'south'", "2024-07-01 10:00", "several rows"]),
        (lambda df: df.drop(index=range(100, 165)), 70, ["'south'", "2024-07-03 22:00", "too short"]),
        (lambda df: df, 13, ["'north'", "2024-07-01 13:00", "too short"]),
        (lambda df: df.drop(index=range(160, 200)), 70, ["'south'", "2024-07-03 22:00", "outside"]),
        (lambda df: df, "2031-01-01", ["'north'", "2031-01-01"]),
        (lambda df: df, "2024-07-03 10:30", ["'north'", "2024-07-03 10:30"]),
        (lambda df: df, "2024-07-03 10:00Z", ["'north'", "time zone"]),
        (lambda df: df, "soon", ["'north'", "soon"]),
        (lambda df: table(CLOCKS["autumn"]), "2024-10-27 02:00", ["'north'", "2024-10-27 02:00", "offset"]),
        (lambda df: table(CLOCKS["autumn"].tz_localize(None)), 70, ["'north'", "2024-10-27 02:00", "clocks"]),
        (lambda df: table(CLOCKS["spring"].tz_localize(None)), "2024-03-31 05:00", ["'north'", "2024-03-31 02:00"]),
        (lambda df: df.assign(size=df.index > 150), 70, ["'south'", "2024-07-03 03:00", "not static"]),
        (lambda df: df.replace(HOURS[5], HOURS[5] + pd.Timedelta("7min")), 70, ["'north'", "2024-07-01 05:07"]),
        (lambda df: df.replace(HOURS[0], HOURS[0] - pd.Timedelta("7min")), 70, ["'north'", "2024-06-30 23:53"]),
        (lambda df: df.drop(columns="heat"), 70, ["future", "'heat'"]),
    ],
)
def test_an_awkward_table_is_refused_by_id_and_time(change, origin, words):
    with pytest.raises(ValueError) as error:
        forecasts(df=change(table())).why(HOURS[origin] if isinstance(origin, int) else origin)
    assert all(word in str(error.value) for word in words), error.value


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: forecasts().why(HOURS[70], ids=["east"]), "'east'"),
        (lambda: forecasts().why(HOURS[70], ahead=7), "horizon=6"),
        (lambda: forecasts().why(HOURS[70], ahead=0), "ahead"),
        (lambda: forecasts().why(HOURS[70], quantile=0.9), "quantiles="),
        (lambda: forecasts().why(HOURS[70], baseline=0), "baseline="),
        (lambda: forecasts(quantiles=[0.1, 0.9]).why(HOURS[70]), "quantile must be"),
        (lambda: forecasts(quantiles=[10, 90]), "between 0 and 1"),
        (lambda: forecasts(naive, horizon=5).why(HOURS[70]), "horizon="),
        (lambda: forecasts(past=["load"]), "two roles"),
        (lambda: forecasts().backtest([]), "empty"),
        (lambda: forecasts().revision(HOURS[77], earlier=HOURS[70], later=HOURS[73]), "within horizon=6"),
        (lambda: forecasts().revision(HOURS[75], earlier=HOURS[73], later=HOURS[70]), "earlier < later"),
        (lambda: forecasts(naive).why(HOURS[70]).plot_backtest("east"), "'north'"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call()


def same(first, second):
    pd.testing.assert_frame_equal(first.to_frame(), second.to_frame())
    assert_array_equal(first.actual, second.actual)
    assert first.sentence(-1) == second.sentence(-1)


def test_a_backtest_is_many_whys_and_survives_folders_and_slices(tmp_path):
    explainer = forecasts(df=table(CLOCKS["autumn"]))
    origins = CLOCKS["autumn"][68:72]
    why = explainer.backtest(origins, ahead=2, budget=300)
    assert why.ids.tolist() == ["north"] * 4 + ["south"] * 4
    same(why[[1, 5]], explainer.why(origins[1], ahead=2, budget=300))
    same(why, explainer.backtest(origins, ahead=2, budget=300, out=tmp_path / "run"))
    same(why, explainer.backtest(origins, ahead=2, budget=300, out=tmp_path / "run"))
    same(why, wx.load(tmp_path / "run"))
    with pytest.raises(ValueError, match="differs"):
        explainer.backtest(origins, ahead=3, budget=300, out=tmp_path / "run")

    top, bottom = wx.load(tmp_path / "run").plot_backtest("south").axes
    assert_allclose(top.lines[0].get_ydata(), cells(table(), "south")[70:74, 0])
    assert_allclose(top.lines[1].get_ydata(), why.output[4:])
    stacked = sum(patch.get_data().values - patch.get_data().baseline for patch in bottom.patches)
    assert_allclose(stacked, (why.output - why.base)[4:])

    summary = why.summary().set_index("feature")["direction"]
    assert_allclose(summary["heat"], (why.signed[..., 2].sum() + why.extras["future"].sum()) / 8)
    dots = why.plot_dependence("heat").axes[0].collections[0].get_offsets()
    assert_allclose(dots[:4, 0], cells(table(), "north")[70:74, 2])


def test_revisions_and_horizons_save_and_load(tmp_path):
    revision = forecasts().revision(HOURS[76], earlier=HOURS[70], later=HOURS[73], out=tmp_path / "run")
    revision.save(tmp_path / "revision.wx")
    same(forecasts().revision(HOURS[76], earlier=HOURS[70], later=HOURS[73])[1], wx.load(tmp_path / "revision.wx")[1])
    outputs = forecasts().horizons(HOURS[70], interactions=2)
    outputs.save(tmp_path / "horizons.wx")
    loaded = wx.load(tmp_path / "horizons.wx")[1]
    same(outputs.of("2 ahead")[1], loaded.of("2 ahead"))
    ax = loaded.plot(0).axes[0]
    assert sorted(label.get_text() for label in ax.get_xticklabels()) == ["heat", "load", "wind"]
    assert_allclose(ax.images[0].get_array().sum(1), [(w.output - w.base)[0] for w in map(loaded.of, loaded.targets)])


@pytest.mark.long
def test_workers_give_the_same_backtest():
    def model(x):
        return np.tanh(x[:, -6:, 0] - x[:, :6, 0])

    same(forecasts(model).backtest(HOURS[60:70]), forecasts(model).backtest(HOURS[60:70], n_jobs=2))


@pytest.mark.parametrize("players", [{"block": 4}, {"players": ["old"] * 6 + ["new"] * 6}, {"players": "times"}])
def test_larger_players_add_up_and_are_drawn(players):
    why = forecasts().backtest(HOURS[70:72], ids=["north"], budget=300, **players)
    adds_up(why)
    assert "heat" in why.top(30)["feature"].tolist()
    assert all(figure.axes for figure in (why.waterfall(0), why.plot(0), why.plot_backtest(), why.plot_beeswarm()))
