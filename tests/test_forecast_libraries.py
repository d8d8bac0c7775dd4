"""Other libraries' models, as they are: what is explained is the library's own forecast."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightgbm import LGBMRegressor
from mlforecast import MLForecast
from mlforecast.lag_transforms import ExpandingMean, RollingMean
from mlforecast.target_transforms import Differences, LocalStandardScaler
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from test_forecasts import COLUMNS, HOURS, adds_up, cells, table, usual

import winordx as wx
from winordx.forecasts.libraries import MLForecastModel

NAMES = {"id_col": "zone", "time_col": "time", "target_col": "load"}


def trees(**options):
    return LGBMRegressor(n_estimators=15, min_child_samples=3, n_jobs=1, verbose=-1, **options)


def own_forecast(model, df, origin, future=()):
    known = df[["zone", "time", *future]] if future else None
    return model.predict(6, new_df=df[df["time"] <= origin], X_df=known).iloc[:, 2:].to_numpy().reshape(2, 6, -1)


CASES = {
    "lags": ({}, {}, "recursion"),
    "lags beyond the window": ({"lags": [1, 20], "target_transforms": [Differences([6])]}, {}, "recursion"),
    "scaled": ({"target_transforms": [Differences([1]), LocalStandardScaler()]}, {}, "recursion"),
    "means": ({"lag_transforms": {1: [ExpandingMean()], 2: [RollingMean(4)]}}, {}, "recursion"),
    "id as a feature": ({}, {"static_features": ["zone", "size"]}, "recursion"),
    "arrays": ({}, {"static_features": ["zone", "size"], "as_numpy": True}, "recursion"),
    "direct": ({}, {"max_horizon": 6, "static_features": ["zone", "size"]}, "library"),
}


@pytest.mark.parametrize("name", CASES)
def test_mlforecast_is_explained_as_it_forecasts(name):
    settings, fitting, route = CASES[name]
    df = table(HOURS.tz_localize("Asia/Tokyo")).drop(columns="wind").astype({"zone": "category"})
    model = MLForecast(trees(), freq="h", **{"lags": [1, 2, 6], "date_features": ["hour"]} | settings)
    model.fit(df[df["time"] < "2024-07-04 18:00"], **NAMES, **{"static_features": ["size"]} | fitting)
    before = model.predict(6, X_df=df[["zone", "time", "heat"]])

    explainer = wx.Forecasts(model, df, **COLUMNS, future=["heat"])
    outputs = explainer.horizons("2024-07-04 08:00", budget=100)
    assert outputs.meta["route"] == route
    pd.testing.assert_frame_equal(model.predict(6, X_df=df[["zone", "time", "heat"]]), before)
    own = own_forecast(model, df, "2024-07-04 08:00", ["heat"])
    assert_allclose([outputs.of(target).output for target in outputs.targets], own[..., 0].T, rtol=1e-9)

    for zone in ("north", "south"):
        rows = df.index[df["zone"] == zone][69:87]
        df.loc[rows, ["load", "heat"]] = usual(cells(table(), zone), 80)[:, [0, 2]]
    assert_allclose(outputs.of("6 ahead").base, own_forecast(model, df, "2024-07-04 08:00", ["heat"])[:, 5, 0])


def test_both_routes_give_the_same_revision(monkeypatch):
    df = table()[["zone", "time", "load"]]
    model = MLForecast(LinearRegression(), freq="h", lags=[1, 2, 6]).fit(df, **NAMES)
    times = {"time": HOURS[85], "earlier": HOURS[80], "later": HOURS[83]}
    fast = wx.Forecasts(model, df, **COLUMNS).revision(**times)
    assert_allclose(fast.base, own_forecast(model, df, HOURS[80])[:, 4, 0])
    assert not fast.extras["drift"].any()
    monkeypatch.setattr(MLForecastModel, "faster_routes", lambda self: [])
    plain = wx.Forecasts(model, df, **COLUMNS).revision(**times)
    assert (fast.meta["route"], plain.meta["route"]) == ("recursion", "library")
    assert_allclose(fast.signed, plain.signed, atol=1e-9)


def test_a_backtest_of_mlforecast_goes_on_in_its_folder(tmp_path):
    df = table()[["zone", "time", "load"]]
    model = MLForecast(trees(), freq="h", lags=[1, 6], target_transforms=[LocalStandardScaler()]).fit(df, **NAMES)
    for _ in range(2):
        why = wx.Forecasts(model, df, **COLUMNS).backtest(HOURS[[70, 80]], ahead=2, block=4, out=tmp_path)
    own = [own_forecast(model, df, origin)[:, 1, 0] for origin in HOURS[[70, 80]]]
    assert_allclose(why.output, np.transpose(own).ravel())


def test_mlforecast_with_categories_quantiles_and_single_precision():
    df = table()[["zone", "time", "load"]].astype({"load": "float32"})
    df["sky"] = pd.Categorical(np.where(df["load"].diff() > 2, "rain", "clear"))
    models = {name: trees(objective="quantile", alpha=level) for name, level in [("low", 0.1), ("high", 0.9)]}
    model = MLForecast(models, freq="h", lags=[1, 6]).fit(df, **NAMES, static_features=[])
    explainer = wx.Forecasts(model, df, **COLUMNS, future=["sky"], quantiles=[0.1, 0.9])
    why = explainer.why(HOURS[80], ahead=2, quantile=[0.1, 0.9], budget=80)
    assert_allclose(why.output, np.diff(own_forecast(model, df, HOURS[80], ["sky"]))[:, 1, 0], rtol=1e-5)
    adds_up(why)


def test_mlforecast_refuses_what_it_would_not_read():
    df = table()
    model = MLForecast(LinearRegression(), freq="h", lags=[1])
    with pytest.raises(ValueError, match="not been fitted"):
        wx.Forecasts(model, df, **COLUMNS)
    model.fit(df[["zone", "time", "load", "heat"]], **NAMES, static_features=[])
    for options, words in [
        ({"future": []}, r"future=\['heat'\]"),
        ({"past": ["wind"]}, "past="),
        ({"static": ["size"]}, "static="),
        ({"quantiles": [0.1, 0.9]}, "holds the models"),
        ({"inputs": "torch"}, "inputs="),
    ]:
        with pytest.raises(ValueError, match=words):
            wx.Forecasts(model, df, **COLUMNS, **{"future": ["heat"]} | options)
    days = pd.date_range("2024-01-01", periods=100)
    with pytest.raises(ValueError, match="freq='h'"):
        wx.Forecasts(model, table(days), **COLUMNS, future=["heat"]).why(days[80])


def darts_series(df, columns, **options):
    from darts import TimeSeries

    return TimeSeries.from_group_dataframe(df, "zone", "time", columns, drop_group_cols="zone", **options)


@pytest.mark.long
@pytest.mark.parametrize("chunk", [6, 8])
def test_a_global_darts_model_with_every_kind_of_column(chunk):
    from darts.models import LinearRegressionModel

    df = table().assign(rain=np.random.default_rng(3).normal(size=200))
    loads = darts_series(df, ["load"], static_cols=["size"])
    covariates = {
        "past_covariates": darts_series(df, ["rain", "wind"]),
        "future_covariates": darts_series(df, ["heat"]),
    }
    lags = {"lags": 14, "lags_past_covariates": 3, "lags_future_covariates": (2, chunk)}
    model = LinearRegressionModel(**lags, output_chunk_length=chunk, add_encoders={"cyclic": {"future": ["hour"]}})
    model.fit(loads, **covariates)

    explainer = wx.Forecasts(model, df, **COLUMNS, past=["wind", "rain"], future=["heat"], static=["size"])
    why = explainer.why(HOURS[80], ahead=4, budget=300)
    own = model.predict(6, [load[:81] for load in loads], **covariates)
    assert_allclose(why.output, [series.values()[3, 0] for series in own])
    weight = model.model.coef_[3, model.lagged_feature_names.index("wind_pastcov_lag-1")]
    values = cells(df, "north")
    assert_allclose(why.signed[0, -1, 1], weight * (values[80, 1] - usual(values, 80)[11, 1]))
    with pytest.raises(ValueError, match="past="):
        wx.Forecasts(model, df, **COLUMNS, future=["heat"], static=["size"]).why(HOURS[80])


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::UserWarning:statsmodels")
@pytest.mark.parametrize("times", [HOURS, pd.RangeIndex(100)], ids=["dates", "numbers"])
def test_local_and_probabilistic_darts_models(times):
    from darts import TimeSeries, models

    df = table(times, ["north"])
    load = TimeSeries.from_dataframe(df, "time", "load")

    def why(model, **options):
        return wx.Forecasts(model, df, **COLUMNS).why(times[-1], ahead=3, block=4, **options)

    for model in (models.NaiveSeasonal(6), models.NaiveMean(), models.ARIMA(1, 0, 0), models.Theta()):
        assert_allclose(why(model.fit(load)).output, model.predict(6).values()[2])

    quantiles = models.LinearRegressionModel(6, output_chunk_length=6, likelihood="quantile", quantiles=[0.1, 0.5, 0.9])
    own = quantiles.fit(load).predict(6, predict_likelihood_parameters=True)
    assert_allclose(why(quantiles, quantile=0.9).output, own.values()[2, 2])

    sampling = models.LinearRegressionModel(3, likelihood="poisson").fit(load)
    sampled = why(sampling, quantile=0.9)
    assert_allclose(
        sampled.output, np.quantile(sampling.predict(6, num_samples=200, random_state=0).all_values()[2], 0.9)
    )
    assert not sampled.signed[0, :8].any()


@pytest.mark.long
def test_chronos_bolt():
    from chronos import BaseChronosPipeline

    pipeline = BaseChronosPipeline.from_pretrained("amazon/chronos-bolt-tiny")
    window = torch.tensor(cells(table(), "south")[None, 69:81, 0])
    own, _ = pipeline.predict_quantiles(window, prediction_length=6, quantile_levels=[0.1, 0.5, 0.9])
    explainer = wx.Forecasts(pipeline, table(), **COLUMNS)
    assert_allclose(explainer.why(HOURS[80], ahead=2, budget=200).output[1], own[0, 1, 1], rtol=1e-5)
    width = explainer.horizons(HOURS[80], quantile=(0.1, 0.9), players=wx.players.components(6)).of("2 ahead")
    assert_allclose(width.output[1], own[0, 1, 2] - own[0, 1, 0], rtol=1e-4)
    adds_up(explainer.revision(HOURS[83], earlier=HOURS[78], later=HOURS[80]))
    with pytest.raises(ValueError, match="past="):
        wx.Forecasts(pipeline, table(), **COLUMNS, past=["wind"])


@pytest.mark.long
def test_a_chronos_model_that_samples_gets_the_same_random_numbers_in_every_row():
    from chronos import ChronosConfig, ChronosModel, ChronosPipeline
    from transformers import T5Config, T5ForConditionalGeneration

    tokens = {"n_tokens": 32, "n_special_tokens": 2, "pad_token_id": 0, "eos_token_id": 1, "use_eos_token": True}
    sampling = {"num_samples": 5, "temperature": 1.0, "top_k": 20, "top_p": 1.0}
    bins = {"low_limit": -3.0, "high_limit": 3.0}
    config = ChronosConfig("MeanScaleUniformBins", bins, 12, 6, model_type="seq2seq", **tokens, **sampling)
    sizes = T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
    pipeline = ChronosPipeline(
        config.create_tokenizer(), ChronosModel(config, T5ForConditionalGeneration(sizes)).eval()
    )

    state = torch.get_rng_state()
    why = wx.Forecasts(pipeline, table(), **COLUMNS).why(HOURS[80], ids=["south"], block=4)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(0)
    own, _ = pipeline.predict_quantiles(torch.tensor(cells(table(), "south")[None, 69:81, 0]).float(), 6, [0.5])
    assert_allclose(why.output, own[0, 0], rtol=1e-6)
