"""Every engine equals the literal algorithm, and no model is given an engine that is wrong for it."""

import copy
import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from zoo import MODELS, ROUTE_OF, D, H, Net, Table, gru, left_conv, logits, oracle, plain, series

import winordx as wx
from winordx.engines import sweep


@pytest.mark.parametrize("name", MODELS)
def test_engines_equal_the_literal_algorithm(name):
    best, make = MODELS[name]
    model, x, generator = make(), series(), Table(14, 2, 4)
    x[1, 6, 0] = 8  # sets off the alarm
    expected = oracle(model, x, generator)
    assert abs(expected).max() > 1e-3

    per_step = name == "packed" or model(torch.tensor(x)).ndim == 3
    right = {"auto", best, "prefix"} | ({"causal"} if best == "resume" and per_step else set())
    for engine in ["auto", "resume", "causal", "prefix"]:
        winit = wx.WinIT(logits(model), window=4, generator=generator, samples=2, engine=engine)
        if engine in right:
            exp = winit.attribute(x)
            assert exp.meta["engine"] == (best if engine == "auto" else engine)
            assert_allclose(exp.by_lag, expected, atol=1e-5, rtol=0)
            if engine in ("auto", best):
                assert exp.meta["route"] == ROUTE_OF[name], exp.meta["skipped"]
        else:
            with pytest.raises(ValueError, match=f"engine='{engine}' would be wrong"):
                winit.attribute(x)


@pytest.mark.filterwarnings("ignore:WinIT cuts each series")
@pytest.mark.parametrize("name", MODELS)
def test_one_prediction_equals_the_literal_algorithm(name):
    model, x, generator = MODELS[name][1](), series(2, 12), Table(12, 1, 12)
    by_lag = oracle(model, x, generator)
    exp = wx.WinIT(logits(model), window=2, generator=generator).attribute(x, at=9)
    assert_allclose(exp.values[:, :10], np.stack([by_lag[:, a, :, 9 - a] for a in range(10)], 1), atol=1e-5, rtol=0)
    assert not exp.values[:, 10:].any()
    assert exp.meta["route"] == ROUTE_OF[name]


def band(x):
    return (x[..., :1] - 7).abs() < 0.05


RARE = {
    "latched": ("causal", lambda m, x: plain(m, x) + 3 * band(x).cummax(1).values),
    "latched, saturated probabilities": (
        "causal",
        lambda m, x: (plain(m, x) - 10 + band(x).cummax(1).values).sigmoid(),
    ),
    "latched, last step only": ("prefix", lambda m, x: plain(m, x)[:, -1] + 3 * band(x).any(1)),
    "for two steps, last step only": ("prefix", lambda m, x: plain(m, x)[:, -1] + 3 * band(x[:, -2:]).any(1)),
    "looks ahead": ("prefix", lambda m, x: plain(m, x) + 3 * band(x).any(1, keepdim=True)),
}


@pytest.mark.parametrize("name", RARE)
def test_a_branch_that_only_one_late_series_reaches(name):
    engine, run = RARE[name]
    model, x, generator = Net(run, rnn=gru()), series(150, 12), Table(12, 1, 3)
    probs = "probabilities" in name
    winit = wx.WinIT(model if probs else logits(model), window=3, generator=generator)
    assert winit.attribute(x).meta["engine"] == "resume"

    x[140, 5, 0] = 7
    exp = winit.attribute(x)
    assert exp.meta["engine"] == engine
    assert "one of the series" in exp.meta["skipped"]["resume"]
    predict = (lambda x: torch.cat([1 - model(x)[:, -1], model(x)[:, -1]], -1)) if probs else None
    assert_allclose(exp.by_lag, oracle(model, x, generator, predict), atol=1e-5, rtol=0)


def test_a_branch_that_only_replacements_reach():
    model, x, generator = Net(RARE["latched"][1], rnn=gru()), series(8, 12), Table(12, 1, 3)
    generator.table[:, :, :, 0, 0] = 7
    exp = wx.WinIT(logits(model), window=3, generator=generator).attribute(x)
    assert "replaced values" in exp.meta["skipped"]["resume"]
    assert_allclose(exp.by_lag, oracle(model, x, generator), atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(16))
def test_random_shapes_lengths_and_chunk_sizes(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    count, steps, window, samples = (int(rng.integers(1, high)) for high in (5, 12, 14, 4))
    rows = int(rng.choice([1, 5, 64]))
    numbers = int(rng.choice([100, 2000, 2**22]))
    monkeypatch.setattr(sweep, "ON_CPU", sweep.Capacity(numbers, rows, series=3, may_wait=True))
    names = ["gru", "packed", "convnet", "attention pooling", "last step only", "state from the first step"]
    name = [*names, "masked transformer", "a loop whose state fades"][seed % 8]
    model = MODELS[name][1]()
    x, lengths, generator = (
        series(count, steps, seed=seed),
        rng.integers(1, steps + 1, count),
        Table(steps, samples, window),
    )
    x[np.arange(steps) >= lengths[:, None]] = np.nan

    exp = wx.WinIT(logits(model), window=window, generator=generator, samples=samples).attribute(x, lengths=lengths)
    assert exp.meta["route"] == ROUTE_OF[name] or lengths.max() == 1, exp.meta["skipped"]
    for s, length in enumerate(lengths):
        assert_allclose(exp.by_lag[s, :length], oracle(model, x[s : s + 1, :length], generator)[0], atol=1e-5, rtol=0)
        assert not exp.by_lag[s, length:].any() and not exp.values[s, length:].any()


@pytest.mark.parametrize("engine", ["resume", "causal", "prefix"])
def test_extras_follow_their_series(engine):
    class Static(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.start, self.head = gru(), nn.Linear(2, H), nn.Linear(H, 1)

        def forward(self, x, static):
            return self.head(self.rnn(x, self.start(static)[None])[0]) + static[:, None, :1]

    model, x, static, generator = Static(), series(), torch.randn(3, 2), Table(14, 1, 4)
    lengths = [9, 14, 11]
    winit = wx.WinIT(wx.Predictor(model, output="values"), window=4, generator=generator, engine=engine)
    exp = winit.attribute(x, lengths=lengths, extras={"static": static})
    for s, length in enumerate(lengths):
        expected = oracle(model, x[s : s + 1, :length], generator, lambda x, s=s: model(x, static[s : s + 1])[:, -1])
        assert_allclose(exp.by_lag[s, :length], expected[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("stop", [None, KeyboardInterrupt, ZeroDivisionError])
def test_the_model_and_the_random_state_are_left_as_they_were(stop):
    model = wx.models.GRUClassifier(D, hidden=H)
    model(torch.randn(4, 5, D)).sum().backward()
    model.head[2].eval()

    def hook(module, inputs, output):
        torch.rand(1), np.random.rand(), random.random()  # noqa: NPY002
        if stop and len(output) > 300:
            raise stop

    model.head.register_forward_hook(hook)

    def snapshot():
        modules = [
            (m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
        ]
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
        numpy_state = np.random.get_state()  # noqa: NPY002
        return modules, [t.tolist() for t in tensors], numpy_state[1].tolist(), numpy_state[2], random.getstate()

    before, winit = copy.deepcopy(snapshot()), wx.WinIT(model, samples=2, generator="marginal").fit(series())
    if stop:
        with pytest.raises(stop):
            winit.attribute(series(10))
    else:
        winit.attribute(series(10))
    assert snapshot() == before
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("alarm", [lambda x: x[..., :1].cummax(1).values > 6, lambda x: band(x).cummax(1).values])
def test_an_alarm_beside_convolutions_is_not_cropped_away(alarm):
    model = Net(lambda m, x: m.head(left_conv(m, x)) + 3 * alarm(x), conv=nn.Conv1d(D, H, 3))
    x, generator = series(70, 20), Table(20, 1, 3)
    x[66, 15, 0] = 7
    exp = wx.WinIT(logits(model), window=3, generator=generator).attribute(x)
    assert_allclose(exp.by_lag, oracle(model, x, generator), atol=1e-5, rtol=0)


def test_an_alarm_that_only_a_carried_value_sets_off():
    model, x = Net(lambda m, x: plain(m, x) + 3 * ((x[..., :1] > 5).cumsum(1) >= 3), rnn=gru()), series(40, 12)
    x[17, 4, 0] = 6
    found, expected = (wx.WinIT(logits(model), generator="carry", engine=e).attribute(x) for e in ("auto", "prefix"))
    assert found.meta["engine"] == "causal"
    assert_allclose(found.by_lag, expected.by_lag, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "pad",
    [
        lambda x: nn.functional.pad(x, (4, 0)),
        lambda x: nn.functional.pad(x, (4, 0), value=1.0),
        lambda x: nn.functional.pad(x, (4, 0), mode="replicate"),
    ],
)
@pytest.mark.parametrize("groups", [1, 2])
def test_dilated_convolutions_however_they_are_padded(pad, groups):
    model = Net(
        lambda m, x: m.head(m.second(pad(left_conv(m, x).relu().transpose(1, 2))).transpose(1, 2)),
        conv=nn.Conv1d(D, H, 3),
        second=nn.Conv1d(H, H, 3, dilation=2, groups=groups, bias=False),
    )
    x, generator = series(2, 20), Table(20, 2, 9)
    exp = wx.WinIT(logits(model), window=9, generator=generator, samples=2).attribute(x)
    padded_with_zeros = not pad(torch.ones(1, 1, 1))[..., 0].item()
    assert exp.meta["route"] == ("streamed-conv" if padded_with_zeros and groups == 1 else "cropped-causal")
    assert_allclose(exp.by_lag, oracle(model, x, generator), atol=1e-5, rtol=0)


def latched(is_set):
    return is_set.cummax(1).values


def near(x, value):
    return (x - value).abs() < 0.2


def a_step_ago(x):
    return nn.functional.pad(x, (0, 0, 1, 0))[:, :-1]


ALARMS = {  # no real series sets one off: feature 0 is 3 a step before feature 1 is -3, and not at the same step
    "thresholds": lambda x: latched((x[..., :1] > 2) & (x[..., 1:2] < -2)),
    "bands": lambda x: latched(near(x[..., :1], 3) & near(x[..., 1:2], -3)),
    "a step late": lambda x: a_step_ago(near(x[..., :1], 3) & near(x[..., 1:2], -3)),
    "a value that lasts": lambda x: latched(near(x[..., :1], 3) & near(a_step_ago(x)[..., :1], 3)),
}
BESIDE = {
    "gru": lambda alarm: Net(lambda m, x: plain(m, x) + 4 * alarm(x), rnn=gru()),
    "last step": lambda alarm: Net(lambda m, x: (plain(m, x) + 4 * alarm(x))[:, -1], rnn=gru()),
    "convolution": lambda alarm: Net(lambda m, x: m.head(left_conv(m, x)) + 4 * alarm(x), conv=nn.Conv1d(D, H, 3)),
}


@pytest.mark.parametrize("at", [None, -1])
@pytest.mark.parametrize("layers", BESIDE)
@pytest.mark.parametrize("alarm", ALARMS)
def test_an_alarm_that_one_replacement_in_thousands_sets_off(alarm, layers, at):
    x = 0.3 * series(40, 20)
    x[..., 2] *= 1000
    x[23, 12, 0] = 3
    x[23, 13, 1] = -3
    network = BESIDE[layers](ALARMS[alarm])
    model = logits(Net(lambda m, x: m.inner(x / x.new_tensor([1, 1, 1000])), inner=network))
    exp = wx.WinIT(model, window=4, generator="carry").attribute(x, at=at)
    expected = wx.WinIT(model, window=4, generator="carry", engine="prefix").attribute(x[23:24], at=at)
    assert_allclose(exp.values[23], expected.values[0], atol=1e-5)


def test_the_largest_effect_is_checked_though_its_replacement_is_small(monkeypatch):
    monkeypatch.setattr(sweep, "ON_CPU", sweep.Capacity(2**22, rows=90, series=64, may_wait=True))
    model = Net(lambda m, x: plain(m, x) + 4 * latched((x[..., :1] - 0.25).abs() < 1e-6), rnn=gru())
    x = series(2, 150)
    generator = Table(150, 1, 3)
    generator.table[0, 90, 0] = torch.tensor(x[0, 90:93])
    generator.table[0, 90, 0, 0, 0] = 0.25
    exp = wx.WinIT(logits(model), window=3, generator=generator).attribute(x)
    assert "replaced values" in exp.meta["skipped"]["resume"]


def test_the_probe_sets_off_an_alarm_on_one_high_and_one_low_feature():
    exp = wx.WinIT(logits(BESIDE["gru"](ALARMS["thresholds"])), generator="carry").attribute(0.3 * series())
    assert "on a probe" in exp.meta["skipped"]["resume"]
