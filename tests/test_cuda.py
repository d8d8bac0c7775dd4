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


def test_training():
    data, model = wx.datasets.state(n_series=200, n_steps=20), wx.models.GRUClassifier(D, hidden=16)
    history = wx.models.fit(model, data.train, device="cuda", lr=0.02)
    assert history["valid_loss"].min() < 0.5
    assert wx.WinIT(model).fit(data.train).attribute(data.test).meta["engine"] == "resume"
