"""On a GPU, every explainer gives what it gives on the CPU."""

import copy

import pytest
import torch
from numpy.testing import assert_allclose
from zoo import MODELS, D, logits, series

import winordx as wx

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("name", ["gru", "lstm, 4 classes", "packed", "convnet", "attention pooling", "bidirectional"])
@pytest.mark.parametrize("generator", ["gru", "marginal", "carry"])
def test_winit(name, generator):
    model, x = MODELS[name][1](), series(6)
    fitted = wx.WinIT(logits(model), generator=generator).fit(x).generator
    on_cpu, on_gpu = (
        wx.WinIT(wx.Predictor(model, output="logits", device=device), generator=fitted, samples=2).attribute(
            x, lengths=[14, 3, 9, 14, 1, 8]
        )
        for device in ("cpu", "cuda")
    )
    assert on_gpu.meta["engine"] == on_cpu.meta["engine"] and on_gpu.meta["device"].startswith("cuda")
    assert_allclose(on_gpu.by_lag, on_cpu.by_lag, atol=1e-5)


def test_ordshap():
    model = MODELS["gru"][1]()
    on_cpu, on_gpu = (
        wx.OrdShap(m, baseline=0.0).attribute(series(2), block=2) for m in (model, copy.deepcopy(model).cuda())
    )
    assert_allclose(on_gpu.gamma, on_cpu.gamma, atol=1e-5)


@pytest.mark.parametrize("name", ["gru", "lstm, 4 classes", "convnet"])
@pytest.mark.parametrize("method", wx.baselines.__all__)
def test_baselines(name, method):
    model, x = MODELS[name][1](), series(6)
    options = {"Dynamask": {"steps": 5}, "FIT": {"epochs": 1}}.get(method, {})
    on_cpu = getattr(wx.baselines, method)(model, **options).fit(x)
    on_gpu = copy.copy(on_cpu)  # the same fitted generator
    on_gpu.predictor = wx.Predictor(model, device="cuda")
    tolerance = 1e-3 if method in ("Dynamask", "GradientShap") else 1e-5  # a sort, and noise drawn on the device
    assert_allclose(on_gpu.attribute(x).values, on_cpu.attribute(x).values, atol=tolerance)


@pytest.mark.parametrize("name", ["gru, 3 layers", "lstm, 4 classes"])
def test_fused_cells_the_monitor_and_episodes(name):
    model, x = MODELS[name][1](), series(2)
    on_cpu = wx.WinIT(model, generator="carry", window=4)
    on_gpu = wx.WinIT(copy.deepcopy(model).cuda(), generator="carry", window=4, compile=True)
    expected, exp, monitor = on_cpu.attribute(x), on_gpu.attribute(torch.tensor(x).cuda()), on_gpu.monitor()
    assert_allclose(exp.by_lag, expected.by_lag, atol=1e-5)
    assert_allclose([monitor.update(step).importance[-1] for step in x[0]], expected.by_lag[0, ..., 0], atol=1e-5)
    assert_allclose(*(w.episodes(expected, k=1).to_frame()["change"] for w in (on_gpu, on_cpu)), atol=1e-5)


def test_training():
    data, model = wx.datasets.state(n_series=200, n_steps=20), wx.models.GRUClassifier(D, hidden=16)
    history = wx.models.fit(model, data.train, device="cuda", lr=0.02)
    assert history["valid_loss"].min() < 0.5
    assert wx.WinIT(model).fit(data.train).attribute(data.test).meta["engine"] == "resume"
