"""Each baseline against its formula, written out with plain calls of the model."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import ndtr, rel_entr
from torch import nn
from zoo import MODELS, D, H, Net, distribution, last_logits, logits, series

import winordx as wx
from winordx.core.series import as_split
from winordx.winit.scoring import step_noise

NAMES = ["gru", "lstm, 4 classes", "convnet", "attention pooling"]


def probabilities(model, x):
    with torch.no_grad():
        return distribution(last_logits(model.eval(), torch.as_tensor(x, dtype=torch.float32)).double()).numpy()


def with_step(x, t, rows):
    changed = np.repeat(x[None, : t + 1], len(rows), 0)
    changed[:, t] = rows
    return changed


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("method", ["FO", "AFO"])
def test_occlusion(name, method):
    model, x, train = MODELS[name][1](), series(1, 5), series(2, 4, seed=1)
    levels, expected = ndtr(step_noise(as_split(x), 10, 0)[0].numpy()), np.zeros((5, D))
    for t, f in np.ndindex(expected.shape):
        rows = np.tile(x[0, t], (10, 1))
        rows[:, f] = (
            6 * levels[t, :, f] - 3
            if method == "FO"
            else np.sort(train[..., f], None)[(8 * levels[t, :, f]).astype(int)]
        )
        expected[t, f] = (
            np.abs(probabilities(model, with_step(x[0], t, rows)) - probabilities(model, x[:, : t + 1])).sum(1).mean()
            / 2
        )
    assert_allclose(getattr(wx.baselines, method)(logits(model)).fit(train).attribute(x).values[0], expected, atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_fit(name):
    model, x = MODELS[name][1](), series(1, 5)
    fit = wx.baselines.FIT(logits(model), epochs=1).fit(series(10))
    draw, expected = fit._generator.conditional(torch.tensor(x), step_noise(as_split(x), 10, 0)), np.zeros((5, D))
    for t in range(1, 5):
        now, before = probabilities(model, x[:, : t + 1]), probabilities(model, x[:, :t])
        for f, rows in enumerate(draw(torch.tensor([0]), torch.tensor([t]), torch.arange(D))[0].numpy()):
            assert (rows[:, f] == x[0, t, f]).all()
            score = (
                rel_entr(now, before).sum()
                - rel_entr(now, probabilities(model, with_step(x[0], t, rows))).sum(1).mean()
            )
            expected[t, f] = 2 / (1 + np.exp(-5 * score)) - 1
    assert_allclose(fit.attribute(x).values[0], expected, atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_integrated_gradients_and_gradient_shap_are_a_path_integral(name):
    model, x = MODELS[name][1]().eval(), torch.tensor(series(1, 5))
    path = (torch.linspace(0.00025, 0.99975, 2000)[:, None, None] * x).requires_grad_()
    gradient = torch.autograd.grad(last_logits(model, path)[:, last_logits(model, x).argmax()].sum(), path)[0]
    expected = (gradient.mean(0) * x[0]).abs().numpy()
    assert_allclose(
        wx.baselines.IntegratedGradients(logits(model), steps=300).attribute(x).values[0],
        expected,
        atol=0.02 * expected.max(),
    )
    sampled = wx.baselines.GradientShap(logits(model), samples=3000).attribute(x).values[0]
    assert_allclose(sampled, expected / 2, atol=0.05 * expected.max())  # half its baselines are the series itself


def test_deeplift_follows_the_rescale_rule():
    model = Net(lambda m, x: m.head(m.relu(m.first(x.sum(1)))), first=nn.Linear(D, H), relu=nn.ReLU(inplace=True))
    x = torch.tensor(series(2, 5))
    with torch.no_grad():
        real, reference = model.first(x.sum(1)), model.first.bias
        slopes = (model.head.weight * (real.relu() - reference.relu()) / (real - reference)) @ model.first.weight
    assert_allclose(wx.baselines.DeepLift(logits(model)).attribute(x).values, (slopes[:, None] * x).abs(), atol=1e-5)


def literal_mask(model, x, area, areas, steps, deletion):
    mask, time = torch.full_like(x, 0.5, requires_grad=True), torch.arange(len(x)).double()
    optimizer, classes = torch.optim.SGD([mask], lr=1, momentum=1), distribution(model(x[None])[0]).argmax(-1)
    wanted = (torch.arange(x.numel()) >= int((1 - area) * x.numel())).double()

    def error():
        if deletion:
            hidden = mask * x.mean(0) + (1 - mask) * x
        else:
            weights = (
                -((time[:, None, None] - time[:, None]) ** 2) / (2 * (1 - mask[:, None]).clamp(min=0.05) ** 2)
            ).exp()
            hidden = (weights * x).sum(1) / weights.sum(1)
        return nn.functional.nll_loss(distribution(model(hidden[None])[0]).log(), classes) * (-1 if deletion else 1)

    for step in range(steps):
        optimizer.zero_grad()
        size = 0.1 * 100 ** (step / steps) * (mask.flatten().sort(stable=True).values - wanted).square().mean()
        ((error() + size + (0 if deletion else mask.diff(dim=0).abs().mean())) / areas).backward()
        optimizer.step()
        mask.data.clamp_(0, 1)
    return error().item(), mask.detach().numpy()


@pytest.mark.parametrize("name", ["gru", "lstm, 4 classes"])
@pytest.mark.parametrize("deletion", [False, True])
def test_dynamask(name, deletion):
    model, x, areas = MODELS[name][1]().double().eval(), torch.tensor(series(2, 8)).double(), [0.25, 0.5]
    options = {"deletion": True, "perturbation": "mean", "smoothness": 0} if deletion else {}
    found = wx.baselines.Dynamask(model, areas=areas, steps=12, **options).attribute(x).values
    for one, mask in zip(x, found):
        fits, p = [literal_mask(model, one, area, 2, 12, deletion) for area in areas], distribution(model(one[None]))
        good = [fit for fit in fits if not deletion and fit[0] < -(p * p.log()).mean()]
        assert_allclose(mask, (good[0] if good else min(fits, key=lambda fit: fit[0]))[1], atol=1e-6)


@pytest.mark.parametrize("method", wx.baselines.__all__)
def test_a_score_does_not_depend_on_neighbours_or_padding(method):
    options = {"Dynamask": {"steps": 3}, "FIT": {"epochs": 1}}.get(method, {})
    explainer = getattr(wx.baselines, method)(MODELS["lstm, 4 classes"][1](), **options).fit(series(8, seed=1))
    x, lengths = series(4, 9), [9, 4, 9, 1]
    together = explainer.attribute(x, lengths=lengths)
    for s, length in enumerate(lengths):
        assert_allclose(together.values[s, :length], explainer.attribute(x[[s], :length]).values[0], atol=1e-5)
        assert not together.values[s, length:].any()
