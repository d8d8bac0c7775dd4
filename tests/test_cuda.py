"""On a GPU, every explainer gives what it gives on the CPU.

With WINORDX_TEST_DEVICE=cpu these tests run without one. That rehearses their code, and says nothing about CUDA.
"""

import copy
import os
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from zoo import MODELS, D, H, Net, logits, series

import winordx as wx

DEVICE = os.environ.get("WINORDX_TEST_DEVICE", "cuda")
LENGTHS = [14, 3, 9, 14, 1, 8]
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a CUDA device")

RESUME = "resume-device" if DEVICE == "cuda" else "resume-tuned"
COMPILED = "resume-c" if DEVICE == "cpu" else "resume-triton" if find_spec("triton") else RESUME


def fading_loop(net, x):
    state = x.new_zeros(len(x), H)
    outputs = []
    for step in x.unbind(1):
        state = net.cell(step, state * torch.exp(-step[:, :1].abs()))
        outputs.append(net.head(state))
    return torch.stack(outputs, 1)


def masked_encoder(net, x):
    later = nn.Transformer.generate_square_subsequent_mask(x.shape[1], device=x.device, dtype=x.dtype)
    return net.head(net.encoder(net.project(x), later, is_causal=True))


def transformer():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(H, 2, 16, batch_first=True), 2)
    return Net(masked_encoder, project=nn.Linear(D, H), encoder=encoder)


def from_zoo(name):
    return MODELS[name][1]


ROUTES = {
    "gru": (RESUME, from_zoo("gru")),
    "lstm": (RESUME, from_zoo("lstm, 4 classes")),
    "packed": (RESUME, from_zoo("packed")),
    "rnn": ("resume", from_zoo("rnn")),
    "loop": ("resume-loop", lambda: Net(fading_loop, cell=nn.GRUCell(D, H))),
    "convnet": ("streamed-conv", from_zoo("convnet")),
    "transformer": ("cached-attention", transformer),
    "running mean": ("causal", lambda: Net(lambda net, x: net.head(net.mix(x).cumsum(1).tanh()), mix=nn.Linear(D, H))),
    "bidirectional": ("prefix", from_zoo("bidirectional")),
}


def on_both(model):
    return model, copy.deepcopy(model).to(DEVICE)


@pytest.mark.parametrize("name", ROUTES)
def test_every_route(name):
    route, make = ROUTES[name]
    winits = [wx.WinIT(logits(model), generator="carry", window=4) for model in on_both(make())]
    on_cpu, on_device = (winit.attribute(series(6), lengths=LENGTHS) for winit in winits)
    assert on_device.meta["route"] == route, on_device.meta["skipped"]
    assert on_device.meta["device"].startswith(DEVICE)
    assert_allclose(on_device.by_lag, on_cpu.by_lag, atol=1e-5)


@pytest.mark.parametrize("generator", ["gru", "marginal"])
def test_generators_and_one_prediction(generator):
    model, x = from_zoo("gru")(), series(6)
    fitted = wx.WinIT(model, generator=generator).fit(x).generator
    predictors = [wx.Predictor(model, device=device) for device in ("cpu", DEVICE)]
    for at in (None, -1):
        winits = [wx.WinIT(predictor, generator=fitted, samples=2, distance="js") for predictor in predictors]
        on_cpu, on_device = (winit.attribute(x, lengths=LENGTHS, at=at) for winit in winits)
        assert_allclose(on_device.values, on_cpu.values, atol=1e-5)


def test_a_model_behind_a_lambda_resumes():
    model, moved = on_both(from_zoo("gru")().eval())
    behind = wx.Predictor(lambda x: moved(x), output="logits", inputs="torch", device=DEVICE)
    on_cpu, on_device = (wx.WinIT(m, generator="carry").attribute(series()) for m in (model, behind))
    assert on_device.meta["route"] == RESUME, on_device.meta["skipped"]
    assert_allclose(on_device.by_lag, on_cpu.by_lag, atol=1e-5)


@pytest.mark.parametrize("make", [wx.models.GRUClassifier, wx.models.LSTMClassifier])
@pytest.mark.parametrize(("features", "hidden", "layers"), [(39, 200, 1), (3, 8, 2)])
def test_the_compiled_kernel(make, features, hidden, layers):
    model, moved = on_both(make(features, hidden=hidden, layers=layers))
    x = series(2, 8, features)
    expected = wx.WinIT(model, generator="carry", window=4).attribute(x)
    exp = wx.WinIT(moved, generator="carry", window=4, compile=True).attribute(torch.tensor(x, device=DEVICE))
    assert exp.meta["route"] == COMPILED, exp.meta["skipped"]
    assert_allclose(exp.by_lag, expected.by_lag, atol=1e-5)


@pytest.mark.parametrize("name", ["gru, 3 layers", "convnet"])
def test_the_monitor_and_episodes(name):
    x = series(2)
    on_cpu, on_device = (wx.WinIT(model, generator="carry", window=4) for model in on_both(from_zoo(name)()))
    expected = on_cpu.attribute(x)
    monitor = on_device.monitor()
    assert_allclose([monitor.update(step).importance[-1] for step in x[0]], expected.by_lag[0, ..., 0], atol=1e-5)
    changes = [winit.episodes(expected, k=1).to_frame()["change"] for winit in (on_device, on_cpu)]
    assert_allclose(*changes, atol=1e-5)


def test_ordshap():
    explainers = [wx.OrdShap(model, baseline=0.0) for model in on_both(from_zoo("gru")())]
    on_cpu, on_device = (explainer.attribute(series(2, 8), block=2) for explainer in explainers)
    assert_allclose(on_device.gamma, on_cpu.gamma, atol=1e-5)


def squared_error(scores, expected):
    """As a share of the expected scores' squares. Rounding may steer a few samples elsewhere, so cells can differ."""
    return np.square(scores - expected).sum() / np.square(expected).sum()


GRADIENT_MODELS = {name: ROUTES[name][1] for name in ("gru", "lstm", "convnet", "transformer")}


@pytest.mark.parametrize("name", GRADIENT_MODELS)
def test_ordshap_by_gradients(name):
    """cuDNN has no backward pass for a recurrent layer in evaluation mode."""
    models = on_both(GRADIENT_MODELS[name]().eval())
    explainers = [wx.OrdShap(logits(model), baseline=0.0, method="gradients", budget=1024) for model in models]
    on_cpu, on_device = (explainer.attribute(series(1, 12)) for explainer in explainers)
    assert on_device.meta["estimator"] == "gradients" and on_device.meta["device"].startswith(DEVICE)
    assert squared_error(on_device.value, on_cpu.value) < 1e-3
    assert squared_error(on_device.position, on_cpu.position) < 1e-3
    assert not any(layer.training for layer in models[1].modules())
    assert all(weight.grad is None for weight in models[1].parameters())


@pytest.mark.parametrize("name", GRADIENT_MODELS)
def test_contributions_take_gradients_by_default(name):
    x = series(3, 40)
    models = on_both(GRADIENT_MODELS[name]().eval())
    explainers = [wx.Contributions(logits(model), baseline=0.0) for model in models]
    on_cpu, on_device = (explainer.attribute(x, lengths=[40, 25, 33]) for explainer in explainers)
    assert on_device.meta["estimator"] == "gradients", on_device.meta["skipped"]
    assert on_device.meta["device"].startswith(DEVICE)
    assert squared_error(on_device.signed, on_cpu.signed) < 1e-3
    assert_allclose(on_device.base + on_device.signed.sum((1, 2)), on_device.output, atol=1e-4)
    assert not any(layer.training for layer in models[1].modules())
    assert all(weight.grad is None for weight in models[1].parameters())


@pytest.mark.parametrize(("method", "scores"), [(wx.Contributions, "signed"), (wx.OrdShap, "value")])
def test_gradients_through_an_embedding(method, scores):
    tokens = np.arange(1, 21)[None]
    models = on_both(wx.models.TransformerClassifier(21, hidden=8, heads=1, layers=1).eval())
    explainers = [method(model, baseline=0, method="gradients", budget=1024) for model in models]
    on_cpu, on_device = (explainer.attribute(tokens) for explainer in explainers)
    assert on_device.meta["estimator"] == "gradients"
    assert squared_error(getattr(on_device, scores), getattr(on_cpu, scores)) < 1e-3


@pytest.mark.parametrize("name", ["gru", "lstm, 4 classes", "convnet"])
def test_contributions_by_calls(name):
    x = series(6)
    explainers = [wx.Contributions(model, method="mc", budget=512).fit(x) for model in on_both(from_zoo(name)())]
    on_cpu, on_device = (explainer.attribute(x, lengths=LENGTHS, block=4) for explainer in explainers)
    assert squared_error(on_device.signed, on_cpu.signed) < 1e-3
    assert_allclose(on_device.base + on_device.signed.sum((1, 2)), on_device.output, atol=1e-4)


@pytest.mark.parametrize("name", ["gru", "convnet"])
@pytest.mark.parametrize("method", wx.baselines.__all__)
def test_baselines(name, method):
    model, x = from_zoo(name)(), series(4)
    options = {"Dynamask": {"steps": 5}, "FIT": {"epochs": 1}}.get(method, {})
    on_cpu = getattr(wx.baselines, method)(model, **options).fit(x)
    on_device = on_cpu.with_predictor(wx.Predictor(model, device=DEVICE))  # with all that it has learned
    tolerance = 1e-3 if method in ("Dynamask", "GradientShap") else 1e-5  # a sort, and noise drawn on the device
    assert_allclose(on_device.attribute(x).values, on_cpu.attribute(x).values, atol=tolerance)


def test_evaluation():
    data = wx.datasets.from_arrays(series(40), np.arange(40) % 2)
    scores = {"some method": np.abs(data.test.x)}
    options = {"k": 3, "strategies": ["end", "std", "mean", "undo"]}
    on_cpu, on_device = (wx.evaluate(model, data, scores, **options) for model in on_both(from_zoo("gru")()))
    assert_allclose(on_device["value"], on_cpu["value"], atol=1e-4)


def test_training():
    data = wx.datasets.state(n_series=200, n_steps=20)
    model = wx.models.GRUClassifier(D, hidden=16)
    history = wx.models.fit(model, data.train, device=DEVICE, lr=0.02)
    assert history["valid_loss"].min() < 0.5
    assert wx.WinIT(model).fit(data.train).attribute(data.test).meta["route"] == RESUME
