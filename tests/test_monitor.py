"""The monitor gives, step by step, what `attribute` gives for the finished series."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from zoo import MODELS, ROUTE_OF, D, H, Net, Table, fading_loop, gru, left_conv, logits, plain, series

import winordx as wx


def follows_the_batch(winit, x, in_time=None, **fixed):
    in_time = in_time or {}
    extras = {name: [value] for name, value in fixed.items()}
    extras |= {name: wx.PerStep(value.array[None], removed=value.removed) for name, value in in_time.items()}
    exp = winit.attribute(x[None], extras=extras)
    tolerance = min(1e-5, 0.01 * abs(exp.by_lag).max())

    monitor = winit.monitor(extras=fixed)
    for t, step in enumerate(x):
        now = {name: wx.PerStep(value.array[t], removed=value.removed) for name, value in in_time.items()}
        prediction, importance = monitor.update(step, extras=now)
        starts = np.arange(max(0, t + 1 - exp.meta["window"]), t + 1)
        assert_allclose(importance, exp.by_lag[0, starts, :, t - starts], atol=tolerance)
        assert_allclose(prediction, exp.predictions[0, t], atol=1e-5)
    return monitor


@pytest.mark.parametrize("name", MODELS)
def test_the_monitor_on_every_model(name):
    _, make = MODELS[name]
    monitor = follows_the_batch(wx.WinIT(logits(make()), window=4, generator="carry"), series(1)[0])
    assert (monitor.engine == "resume") == ROUTE_OF[name].startswith("resume")


@pytest.mark.parametrize("generator", ["gru", "marginal", "carry", "unfitted", "own"])
def test_the_monitor_with_generators_groups_and_missing_values(generator):
    model = Net(lambda m, x: plain(m, x.nan_to_num(2)), rnn=gru())
    x = series(6)
    x[..., 2] = x[:, :1, 2]
    x[0, :2, 0] = x[0, 5:8, 1] = x[0, 9] = np.nan
    given = {"gru": wx.models.GRUGenerator(epochs=2), "unfitted": "carry", "own": Table(14, 1, 5)}
    groups = None if generator == "unfitted" else [[0, 1], [2]]
    options = {"generator": given.get(generator, generator), "groups": groups, "distance": "js", "compile": True}
    winit = wx.WinIT(logits(model), window=5, **options)
    follows_the_batch(winit if generator == "unfitted" else winit.fit(x), x[0])


@pytest.mark.parametrize("pad", [None, "front"])
def test_the_monitor_with_a_context_and_extras(pad):
    def model(x, gain):
        return gain * (1 + x).prod(1).sum(1)

    predictor = wx.Predictor(model, output="values", context=3, inputs="torch", pad=pad)
    follows_the_batch(wx.WinIT(predictor, window=5, generator="carry"), series(1)[0], gain=2.0)


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = gru(2 * D + 1)
        self.head = torch.nn.Linear(H, 1)

    def forward(self, x, mask, gap):
        return self.head(self.rnn(torch.cat([x * mask, mask, gap[..., None]], 2))[0])


@pytest.mark.parametrize("engine", ["resume", "prefix"])
def test_the_monitor_with_inputs_that_run_in_time(engine):
    mask = (series(1, seed=1)[0] > 0).astype(np.float32)
    in_time = {"mask": wx.PerStep(mask, removed=0), "gap": wx.PerStep(series(1, seed=2)[0, :, 0])}
    winit = wx.WinIT(logits(Masked()), window=4, generator="carry", engine=engine).fit(series())
    monitor = follows_the_batch(winit, series(1)[0], in_time)
    assert monitor.engine == engine

    with pytest.raises(ValueError, match=r"extras\['gap'\] must come with every update"):
        monitor.update(np.zeros(D), extras={"mask": wx.PerStep(mask[0], removed=0)})
    with pytest.raises(TypeError, match=r"extras\['mask'\] runs in time"):
        winit.monitor(extras=in_time)


BOUNDED = {
    **{name: MODELS[name] for name in ("gru", "convnet", "a loop whose state fades")},
    "an lstm cell that fades, last step only": (
        "resume",
        lambda: Net(lambda m, x: fading_loop(m, x)[:, -1], cell=torch.nn.LSTMCell(D, H)),
    ),
    "a grouped convolution": (
        "causal",
        lambda: Net(lambda m, x: m.head(left_conv(m, x)[..., :H]), conv=torch.nn.Conv1d(D, 9, 3, groups=D)),
    ),
}


@pytest.mark.parametrize("window", [1, 5])
@pytest.mark.parametrize("name", list(BOUNDED)[2:])
def test_the_monitor_where_layers_cannot_be_stepped(name, window):
    follows_the_batch(wx.WinIT(logits(BOUNDED[name][1]()), window=window, generator="carry"), series(1)[0])


@pytest.mark.parametrize("name", BOUNDED)
def test_the_work_of_a_step_does_not_grow_with_time(name):
    engine, make = BOUNDED[name]
    model = make()
    monitor = wx.WinIT(logits(model), generator="carry").monitor()
    monitor.update(np.zeros(D))
    cells = []
    model.register_forward_pre_hook(lambda _, given: cells.append(given[0].numel()))
    work = []
    for step in series(1, 25)[0]:
        cells.clear()
        monitor.update(step)
        work.append(sum(cells))
    assert monitor.engine == engine
    assert work[-1] == work[15] > 0
    assert monitor._follower.past.x.shape[1] == 10


def test_the_monitor_survives_bad_input():
    monitor = wx.WinIT(MODELS["gru"][1](), generator="carry").monitor()
    monitor.update(np.zeros(D))
    for bad, error in [([1, 2], "3 finite numbers"), ([1, 2, np.inf], "finite"), ([1, 2, np.nan], "does not accept")]:
        with pytest.raises(ValueError, match=error):
            monitor.update(bad)
    assert monitor.update(np.ones(D)).importance.shape == (2, D)


def test_the_monitor_stops_at_memory_that_it_cannot_follow():
    model = Net(lambda m, x: plain(m, x) + ((x[..., :1] - 7).abs() < 0.01).cummax(1).values, rnn=gru())
    monitor = wx.WinIT(logits(model), generator="carry").monitor()
    for value in (0, 1, 7):
        monitor.update(np.full(D, value))
    for error in ("memory outside its recurrent layers", "has stopped"):
        with pytest.raises(ValueError, match=error):
            monitor.update(np.zeros(D))


@pytest.mark.parametrize("fitted", [True, False])
def test_a_labelled_observation_is_read_by_its_labels(fitted):
    winit = wx.WinIT(wx.Predictor(lambda x: x[..., 0], output="values", inputs="numpy"), generator="carry")
    if fitted:
        monitor = winit.fit([pd.DataFrame({"pulse": [70.0, 75], "lactate": [1.0, 2]})]).monitor()
    else:
        monitor = winit.monitor()
        monitor.update(pd.Series({"pulse": 70, "lactate": 1}))
    assert monitor.update(pd.Series({"lactate": 1.5, "pulse": 80})).prediction[0] == 80
    with pytest.raises(ValueError, match=r"expects \['pulse', 'lactate'\]"):
        monitor.update(pd.Series({"lactate": 1.5, "Pulse": 80}))


@pytest.mark.parametrize("name", ["gru", "a loop whose state fades", "a grouped convolution"])
def test_the_monitor_stops_at_memory_that_only_a_replacement_reaches(name):
    def alarmed(m, x):
        return m.inner(x) + 4 * ((x[..., :2] - 7).abs() < 0.01).all(2, keepdim=True).cummax(1).values

    model = Net(alarmed, inner=BOUNDED[name][1]())
    monitor = wx.WinIT(logits(model), generator="carry").monitor()
    for step in [*series(1)[0], [7, 0, 0], [0, 7, 0]]:
        monitor.update(step)
    with pytest.raises(ValueError, match="memory outside"):
        for step in series(1, 3)[0]:
            monitor.update(step)
