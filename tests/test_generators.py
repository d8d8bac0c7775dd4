"""What stands in for a removed observation."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pins import saved
from zoo import D, H, series

import winordx as wx


def with_age(count=12, steps=10):
    """Series whose feature 1 differs between series and is constant within each."""
    x = series(count, steps)
    x[..., 1] = x[:, :1, 1]
    return x


def quick_gru():
    return wx.models.GRUGenerator(epochs=2, hidden=4)


@pytest.mark.parametrize("samples", [None, 3])
def test_a_constant_feature_scores_at_step_0_alone(samples):
    x = with_age()
    winit = wx.WinIT(wx.models.GRUClassifier(D, hidden=H), generator=quick_gru(), samples=samples).fit(x)
    exp = winit.attribute(x[:3])
    assert exp.values[:, 0, 1].all() and not exp.values[:, 1:, 1].any()
    assert exp.values[:, 1:, 0].all()


def test_a_feature_that_changes_in_one_training_series_is_forecast():
    x = with_age()
    x[5, 7:, 1] += 1
    forecast = quick_gru().fit(x).forecast(torch.tensor(x), torch.tensor([4]), 2)
    assert (forecast[:, 0, 0, 0, 1].numpy() != x[:, 3, 1]).all()


def test_what_is_carried_is_saved(tmp_path):
    x = with_age()
    quick_gru().fit(x).save(tmp_path / "generator.wx")
    forecast = wx.load(tmp_path / "generator.wx").forecast(torch.tensor(x), torch.tensor([0, 4]), 2)[:, :, 0, :, 1]
    assert_allclose(forecast[:, 0], x[..., 1].mean(), rtol=1e-5)
    assert_array_equal(forecast[:, 1], x[:, 4:6, 1])


def test_a_generator_of_format_1_carries_nothing():
    x = with_age()
    forecast = saved("GRUGenerator").forecast(torch.tensor(x), torch.tensor([4]), 2)
    assert (forecast[:, 0, 0, 0, 1].numpy() != x[:, 3, 1]).all()


@pytest.mark.parametrize("make", [quick_gru, wx.models.CarryGenerator, wx.models.MarginalGenerator])
def test_forecasts_are_the_same_in_any_units(make):
    x = with_age()
    units = np.array([1e-12, 1e12, 1], np.float32)
    noise = torch.randn(len(x), 10, 2, 3, D)
    plain, rescaled = (
        make().fit(data).forecast(torch.tensor(data), torch.arange(10), 3, noise) for data in (x, x * units)
    )
    assert_allclose(rescaled.numpy() / units, plain, atol=1e-4)
