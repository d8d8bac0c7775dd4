"""The synthetic data sets, a user's own, and training on them."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score
from torch.overrides import TorchFunctionMode

import winordx as wx


@pytest.mark.parametrize("name", ["spike", "delayed_spike", "state", "freq_shapes", "seq_comb", "low_var"])
def test_synthetic_data_follows_its_seed(name):
    make = getattr(wx.datasets, name)
    first, again, other = (make(n_series=50, seed=seed) for seed in (1, 1, 2))
    assert (len(first.train), len(first.test)) == (40, 10)
    assert_array_equal(first.test.x, again.test.x)
    assert not np.allclose(first.test.x, other.test.x)
    assert sorted([*first.train.ids, *first.test.ids]) == list(range(50))


@pytest.mark.parametrize("delay", [0, 2, 12, 79])
def test_the_label_follows_the_first_spike_by_the_delay(delay):
    data = wx.datasets.delayed_spike(delay=delay, n_series=400).train
    for x, y, truth in zip(data.x, data.y, data.truth):
        spikes = np.flatnonzero(np.diff(x[:, 0], prepend=0) > 1.1)
        on = spikes[0] + delay if len(spikes) else 80
        assert_array_equal(y, np.arange(80) >= on)
        assert np.argwhere(truth).tolist() == ([[spikes[0], 0]] if on < 80 else [])


def test_state_follows_its_recipe():
    data = wx.datasets.state().train
    last_change = np.maximum.accumulate(np.where(data.truth.any(2), np.arange(200), 0), 1)
    hidden = np.take_along_axis(data.truth[..., 2], last_change, 1)
    dwell = (np.arange(200) - last_change)[:, :-1]
    assert_allclose(hidden[:, 1:][~hidden[:, :-1]].mean(), 0.05, atol=0.003)
    for low, high in [(0, 5), (15, 40)]:
        cases = hidden[:, :-1] & (dwell >= low) & (dwell < high)
        assert_allclose(hidden[:, 1:][cases].mean(), (0.95 - dwell[cases] / 500).mean(), atol=0.008)
    chance = 1 / (1 + np.exp(-2 * np.where(hidden, data.x[..., 2], data.x[..., 1])))
    for cases in (chance < 0.3, chance > 0.7):
        assert_allclose(data.y[cases].mean(), chance[cases].mean(), atol=0.005)


def test_the_class_of_a_whole_series_can_be_read_from_its_true_cells():
    shapes = wx.datasets.freq_shapes(n_series=100).train
    for x, truth, label in zip(shapes.x[..., 0], shapes.truth[..., 0], shapes.y):
        ends = np.flatnonzero(truth[:-1] & ~truth[1:])
        starts = np.flatnonzero(~truth[:-1] & truth[1:])
        (period,) = {*np.diff(ends), *np.diff(starts)}
        assert shapes.classes[label] == f"{'up' if x[truth].mean() > 0 else 'down'} every {period}"

    ramps = wx.datasets.seq_comb(n_series=100).train
    for x, truth, label in zip(ramps.x, ramps.truth, ramps.y):
        in_order = sorted(np.flatnonzero(truth.any(0)), key=lambda feature: truth[:, feature].argmax())
        stretches = [x[truth[:, feature], feature] for feature in in_order]
        assert all(15 <= len(stretch) <= 29 for stretch in stretches)
        slopes = ["up" if np.polyfit(range(len(stretch)), stretch, 1)[0] > 0 else "down" for stretch in stretches]
        assert ramps.classes[label] == (", ".join(slopes) or "no ramps")

    still = wx.datasets.low_var(n_series=100).train
    for x, truth, label in zip(still.x, still.truth, still.y):
        assert 10 <= truth.sum() <= 19
        assert still.classes[label] == f"feature {truth.any(0).argmax()} {'high' if x[truth].mean() > 0 else 'low'}"


@pytest.mark.parametrize(
    "options, message",
    [
        ({"y": np.zeros((10, 4))}, "y must have shape"),
        ({"y": [np.nan] * 10}, "y holds NaN"),
        ({"y": ["yes"] * 9 + [None]}, "y holds NaN, infinity or empty text"),
        ({"y": ["yes"] * 9 + [np.nan]}, "y holds NaN, infinity or empty text"),
        ({"y": ["0.5", "1.25"] * 5}, "y holds quantities as text"),
        ({"layout": "tbf"}, "layout='tbf' is not known"),
        ({"y": [np.zeros(5)] * 9 + [np.zeros(4)]}, r"y\[9\] has 4 steps"),
        ({"truth": np.zeros((10, 5))}, "truth must have the shape of x"),
        ({"ids": range(9)}, "ids must hold one name for each"),
        ({"test_fraction": 1}, "test_fraction must be above 0 and below 1"),
    ],
)
def test_from_arrays_names_the_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wx.datasets.from_arrays(np.zeros((10, 5, 2)), **options)


@pytest.mark.parametrize("form", [np.array, list, pd.Series, pd.Categorical, lambda words: np.array(words, bytes)])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_arrays_with_features_first_and_text_labels(form, is_ragged):
    rng = np.random.default_rng(0)
    x = [rng.normal(size=(3, rng.integers(3, 7) if is_ragged else 3)) for _ in range(12)]
    words = rng.choice(["walk", "run", "10", "2"], 12).tolist()
    truth = [series > 0 for series in x]
    data = wx.datasets.from_arrays(x if is_ragged else np.stack(x), form(words), truth=truth, layout="bft")
    for part in (data.train, data.test):
        assert part.classes == tuple(sorted(set(words)))
        for row, series in enumerate(part.ids):
            assert np.array_equal(part.x[row, : part.lengths[row]], x[series].T)
            assert part.classes[part.y[row]] == words[series]
        assert np.array_equal(part.truth, part.x > 0)


def test_one_feature_needs_no_axis_and_text_may_label_each_step():
    x = np.arange(12.0).reshape(4, 3)
    test = wx.datasets.from_arrays(x, np.where(x % 2, "odd", "even"), layout="bft").test
    assert np.array_equal(test.x[..., 0], x[test.ids]) and np.array_equal(test.y, x[test.ids] % 2)


@pytest.mark.parametrize("kind", [wx.models.GRUClassifier, wx.models.LSTMClassifier, wx.models.ConvClassifier])
def test_training_reads_the_last_real_step_and_repeats(kind):
    rng = np.random.default_rng(0)
    x = [rng.normal(size=(steps, 2)) for steps in rng.integers(2, 9, 400)]
    data = wx.datasets.from_arrays(x, [one[-1, 0] > 0 for one in x])
    before, models = torch.get_rng_state(), [kind(2, hidden=16, layers=1) for _ in range(2)]
    first, second = (wx.models.fit(model, data.train, epochs=8, lr=0.02, device="cpu") for model in models)
    assert first.equals(second) and torch.equal(before, torch.get_rng_state())
    logits = models[0](torch.tensor(data.test.x).float())[np.arange(len(data.test)), data.test.lengths - 1, 0]
    assert roc_auc_score(data.test.y, logits.detach()) > 0.9


class NoFloat64OnTheDevice(TorchFunctionMode):
    """Fails if a float64 tensor is given a device, or is computed with."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        names_a_device = "device" in (kwargs or {}) or any(isinstance(arg, torch.device) for arg in args)
        is_float64 = [getattr(value, "dtype", None) == torch.float64 for value in (result, *args)]
        assert not is_float64[0] and not (names_a_device and any(is_float64)), function
        return result


@pytest.mark.parametrize("labels", [np.arange(20.0) % 2, np.arange(100.0).reshape(20, 5) % 2])
def test_training_puts_no_float64_on_the_device(labels):
    data = wx.datasets.from_arrays(np.random.default_rng(0).normal(size=(20, 5, 2)), labels)
    with NoFloat64OnTheDevice():
        history = wx.models.fit(wx.models.GRUClassifier(2, hidden=4), data.train, epochs=1, device="cpu")
    assert np.isfinite(history["valid_loss"]).all()


def test_training_refuses_what_it_cannot_use():
    model, x = wx.models.GRUClassifier(2, hidden=4), np.zeros((10, 5, 2))
    with pytest.raises(TypeError, match="from_arrays"):
        wx.models.fit(model, x)
    with pytest.raises(ValueError, match="has no labels"):
        wx.models.fit(model, wx.datasets.from_arrays(x).train)
    with pytest.raises(ValueError, match=r"classes from 0 to 1, but holds 0\.5"):
        wx.models.fit(model, wx.datasets.from_arrays(x, np.full(10, 0.5)).train)
    with pytest.raises(ValueError, match="device='abacus'"):
        wx.models.fit(model, wx.datasets.from_arrays(x, np.zeros(10)).train, device="abacus")


def test_the_generator_holds_its_last_forecast_and_keeps_the_data_units():
    x = 1000 + 50 * torch.randn(40, 12, 2)
    x[..., 1] = 7  # a constant feature
    forecast = wx.models.GRUGenerator(horizon=4, epochs=3).fit(x).forecast(x, torch.arange(12), 9)
    assert_array_equal(forecast[:, :, :, 8], forecast[:, :, :, 3])
    assert_allclose(forecast.mean((0, 1, 2, 3)), [1000, 7], rtol=0.01)
