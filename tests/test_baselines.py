"""Each baseline against its formula written out with plain calls of the model, or against captum."""

import threading
import warnings

import numpy as np
import pytest
import torch
from as_a_device import as_a_device
from captum import attr
from numpy.testing import assert_allclose
from scipy.special import ndtr, rel_entr
from torch import nn
from zoo import MODELS, D, H, Net, distribution, last_logits, logits, series

import winordx as wx
from winordx.baselines.gradients import free_cells
from winordx.core.series import as_split, series_rng
from winordx.engines.sweep import step_noise

NAMES = ["gru", "lstm, 4 classes", "convnet", "attention pooling"]
METHODS = wx.baselines.__all__
NEED_GRADIENTS = ["DeepLift", "Dynamask", "GradientShap", "IntegratedGradients", "TIMING", "WeightedJump"]
SIGNED = ["DeepLift", "GradientShap", "IntegratedGradients", "TIMING"]
TARGETED = [*SIGNED, "AFO", "FIT", "FO", "WeightedJump"]


def quick(method, model, **options):
    """An explainer with small settings."""
    small = {"Dynamask": {"steps": 3, "areas": [0.2, 0.3]}, "FIT": {"epochs": 1}}.get(method, {})
    return getattr(wx.baselines, method)(model, **small | options)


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
    draw, expected = fit.generator_.conditional(torch.tensor(x), step_noise(as_split(x), 10, 0)), np.zeros((5, D))
    for t in range(1, 5):
        now, before = probabilities(model, x[:, : t + 1]), probabilities(model, x[:, :t])
        for f, rows in enumerate(draw(torch.tensor([0]), torch.tensor([t]), torch.arange(D))[0].numpy()):
            assert_allclose(rows[:, f], x[0, t, f], atol=1e-5)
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

    order = series_rng(0, x.numpy()).permutation(x.numel())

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
        size = 0.1 * 100 ** (step / steps) * (mask.flatten()[order].sort(stable=True).values - wanted).square().mean()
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


def test_dynamask_does_not_hand_its_area_to_the_last_steps():
    reads_one_cell = wx.Predictor(lambda x: x[:, 0, 0], output="logits")
    options = {"areas": [0.1], "deletion": True, "perturbation": "mean", "smoothness": 0, "growth": 10_000, "steps": 40}
    x = series(60, 20)
    masks = wx.baselines.Dynamask(reads_one_cell, **options).attribute(x).values
    assert 0.05 < masks[:, -2:].sum() / masks.sum() < 0.15
    assert not np.allclose(masks, wx.baselines.Dynamask(reads_one_cell, seed=1, **options).attribute(x).values)


@pytest.mark.parametrize("areas", [[0.05], [0.25, 0.3]])
@pytest.mark.parametrize("scale", [1e-12, 0.01, 1e12])
def test_dynamask_finds_the_cell_that_a_regression_reads_in_any_units(scale, areas):
    x = 0.3 * series(4, 12)
    x[:, 5, 1] += 3
    model = wx.Predictor(lambda z: scale * z[:, 5, 1:2], output="values", context=12, inputs="torch")
    assert wx.baselines.Dynamask(model, areas=areas, steps=100).attribute(x).values[:, 5, 1].min() > 0.5


def test_the_one_step_methods_record_their_route():
    x = series(2, 6)
    recurrent = wx.baselines.FO(MODELS["gru"][1]()).attribute(x).meta
    assert recurrent["engine"] == "resume" and recurrent["route"].startswith("resume")
    pooled = wx.baselines.AFO(logits(MODELS["attention pooling"][1]())).fit(x).attribute(x).meta
    assert pooled["route"] == "prefix" and pooled["skipped"]


def test_fit_takes_a_fitted_generator(tmp_path):
    model = MODELS["gru"][1]()
    x = series(2, 6)
    trained = wx.baselines.FIT(model, epochs=1).fit(series(10))
    trained.generator_.save(tmp_path / "generator.wx")
    given = wx.baselines.FIT(model, generator=wx.load(tmp_path / "generator.wx"))
    assert given.is_fitted
    assert_allclose(given.attribute(x).values, trained.attribute(x).values, atol=1e-6)
    assert_allclose(given.fit(5 * series(10, seed=3)).attribute(x).values, trained.attribute(x).values, atol=1e-6)

    with pytest.raises(TypeError, match="the generator_ of a fitted FIT"):
        wx.baselines.FIT(model, generator=wx.models.GRUGenerator())
    with pytest.raises(ValueError, match="Pass only one"):
        wx.baselines.FIT(model, generator=trained.generator_, epochs=5)


def test_fit_says_why_a_model_of_fixed_length_scores_0():
    model = wx.Predictor(nn.Sequential(nn.Flatten(), nn.Linear(8 * D, 2)), output="logits", context=8)
    fit = wx.baselines.FIT(model, epochs=1).fit(series(10, 8))
    with pytest.warns(UserWarning) as caught:
        assert not fit.attribute(series(2, 8)).values.any()
    said = " ".join(str(warning.message) for warning in caught)
    assert "steps 0 to 7" in said and "the model makes only one for these series" in said
    with pytest.warns(UserWarning, match="steps 0 to 7"):
        assert fit.attribute(series(2, 9)).values[:, 8].all()


def test_a_saturated_probability_is_not_passed_off_as_no_importance():
    certain = wx.Predictor(lambda x: (x.sum((1, 2)) + 100).sigmoid(), output="probs")
    with pytest.warns(UserWarning, match="TIMING scores every cell 0, because .* no gradient"):
        wx.baselines.TIMING(certain).attribute(series(2, 4))


class LastLogit(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.eval()

    def forward(self, x):
        return last_logits(self.model, x)


def pooled_convolution(tied):
    """The baseline's cells are tied in the pool, or else a position code tells them apart."""
    before = [nn.Conv1d(D, H, 3), nn.Tanh()] if tied else [nn.Tanh(), nn.Conv1d(D, H, 3)]
    layers = nn.Sequential(*before, nn.MaxPool1d(2), nn.Conv1d(H, H, 1), nn.ELU(), nn.Flatten(), nn.Linear(2 * H, 3))
    code = 0 if tied else torch.randn(D, 6)
    return Net(lambda m, x: m.layers(x.mT + code), layers=layers)


@pytest.mark.filterwarnings("ignore:Setting forward, backward hooks")
@pytest.mark.parametrize("method", ["IntegratedGradients", "DeepLift"])
@pytest.mark.parametrize("tied", [False, True])
def test_signed_scores_equal_captums(method, tied):
    model = pooled_convolution(tied)
    x = torch.tensor(series(3, 6))
    baseline = torch.tensor([0.5, -1, 0]).expand_as(x)
    expected = getattr(attr, method)(LastLogit(model)).attribute(x.clone().requires_grad_(), baseline, target=2)
    predictor = wx.Predictor(model, output="logits", context=6)
    exp = getattr(wx.baselines, method)(predictor, baseline=[0.5, -1, 0], target=2).attribute(x)
    assert_allclose(exp.signed, expected.detach(), atol=1e-6)
    assert_allclose(exp.values, np.abs(exp.signed))


def test_gradient_shap_equals_captums_and_batches_series():
    model = MODELS["gru"][1]().eval()
    x = series(6, 5)
    calls = []
    model.register_forward_pre_hook(lambda _, given: calls.append(len(given[0])))
    signed = wx.baselines.GradientShap(model, samples=20).attribute(x).signed
    assert calls[-1] == 6 * 20

    seed = int(series_rng(0, x[4]).integers(2**32))
    np.random.seed(seed)  # noqa: NPY002  captum draws from the global streams
    torch.manual_seed(seed)
    fifth = torch.tensor(x[4:5])
    references = torch.cat([0 * fifth, fifth])
    expected = attr.GradientShap(LastLogit(model)).attribute(fifth, references, n_samples=20, stdevs=1e-4, target=0)
    assert_allclose(signed[4:5], expected, atol=1e-7)


@pytest.mark.parametrize("method", SIGNED)
@pytest.mark.parametrize("outputs", [1, 2])
def test_the_other_class_has_the_other_sign(method, outputs):
    weights = torch.tensor([[0.0, 0.0, 0.0], [1, -2, 0.5]])[-outputs:]
    model = logits(lambda x: 0.1 * x.sum(1) @ weights.T)
    x = series(2, 5)
    for_class_1 = quick(method, model).attribute(x).signed
    assert (np.sign(for_class_1) == np.sign(x * [1, -2, 0.5])).all()
    assert_allclose(quick(method, model, target=0).attribute(x).signed, -for_class_1, atol=1e-6)


@pytest.mark.parametrize("name", ["gru", "lstm, 4 classes"])
def test_timing(name):
    model = MODELS[name][1]().eval()
    x = torch.tensor(series(1, 10))
    probability = distribution(last_logits(model, x))[0]
    target = 1 if len(probability) == 2 else probability.argmax()

    rng = np.random.default_rng(3)
    total = np.zeros((10, D))
    count = np.zeros((10, D))
    for point in range(20):
        free = free_cells(rng, 10, D, 4, (2, 5))
        assert 2 <= (~free).sum() <= 4 * 5
        moved = torch.where(torch.tensor(free), (point + 0.5) / 20 * x, x).requires_grad_()
        distribution(last_logits(model, moved))[0, target].backward()
        total += moved.grad[0].numpy() * free
        count += free
    timing = wx.baselines.TIMING(model, steps=20, stretches=4, stretch_lengths=(2, 5), seed=3)
    assert_allclose(timing.attribute(x).signed[0], x[0].numpy() * total / count, atol=1e-7)


def test_timing_warns_of_cells_that_were_never_free():
    with pytest.warns(UserWarning, match="cells were kept real at every point"):
        wx.baselines.TIMING(MODELS["gru"][1](), stretches=30).attribute(series(1))


def test_the_controls():
    model = MODELS["gru"][1]().eval()
    train = series(6, 5, seed=1)
    x = series(2, 5)
    jumps = np.abs(np.diff(x, axis=1, prepend=x[:, :1]))
    shift = torch.zeros(D, requires_grad=True)
    last_logits(model, torch.tensor(train) + shift).mean().backward()

    deviation = wx.baselines.Deviation(model).fit(train).attribute(x)
    assert_allclose(deviation.values, np.abs(x - train.mean((0, 1))), atol=1e-6)
    assert_allclose(wx.baselines.Jump(model).attribute(x).values, jumps, atol=1e-6)
    weighted = wx.baselines.WeightedJump(model).fit(train).attribute(x)
    assert_allclose(weighted.values, jumps * shift.grad.abs().numpy(), atol=1e-6)


def test_a_jump_spans_a_gap_and_codes_have_no_distance():
    model = logits(lambda x: x.nan_to_num().sum((1, 2)))
    x = np.array([[[np.nan, 1], [2, 5], [np.nan, 5], [7, 2]]])
    jump = wx.baselines.Jump(model).fit(x, categorical=[1]).attribute(x)
    assert jump.values[0].T.tolist() == [[0, 0, 0, 5], [0, 1, 0, 1]]
    deviation = wx.baselines.Deviation(model).fit(x, categorical=[1]).attribute(x)
    assert deviation.values[0].T.tolist() == [[0, 2.5, 0, 2.5], [1, 0, 0, 1]]


def two_layers(run, outputs=1, **layers):
    """A network with the same weights every time."""
    torch.manual_seed(0)
    return Net(run, first=nn.Linear(D, H), second=nn.Linear(H, 5), last=nn.Linear(5, outputs), **layers)


def deeplift(model, x, **options):
    return wx.baselines.DeepLift(wx.Predictor(model, **{"output": "logits"} | options)).attribute(x).signed


def hidden_layers(m, x):
    return m.last(m.outer(m.second(m.inner(m.first(x))))).sum(1)


def plain_network(run=hidden_layers, outputs=1, **layers):
    return two_layers(run, outputs, inner=nn.ReLU(), outer=nn.ReLU(), **layers)


def discards_the_result(m, x):
    hidden = m.first(x)
    m.inner(hidden)
    return m.last(m.outer(m.second(hidden))).sum(1)


@pytest.mark.parametrize("steps", [7, 8])
def test_deeplift_on_reused_modules_time_first_activations_and_wrappers(steps):
    x = series(4, steps)
    plain = plain_network()
    expected = deeplift(plain, x)
    change = plain(torch.tensor(x)) - plain(torch.zeros(x.shape))
    assert_allclose(expected.sum((1, 2)), change.detach()[:, 0], atol=1e-5)

    relu = nn.ReLU()
    assert_allclose(deeplift(two_layers(hidden_layers, inner=relu, outer=relu), x), expected, atol=1e-6)
    time_first = plain_network(lambda m, x: m.last(m.outer(m.second(m.inner(m.first(x))))).sum(0))
    assert_allclose(deeplift(time_first, x, layout="tbf"), expected, atol=1e-6)
    in_place = two_layers(discards_the_result, inner=nn.ReLU(inplace=True), outer=nn.ReLU(inplace=True))
    assert_allclose(deeplift(in_place, x), expected, atol=1e-6)
    assert_allclose(deeplift(lambda x: plain(x), x), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("outputs", "output", "ending", "gain"),
    [
        (1, "probs", nn.Sigmoid(), 1),
        (1, "probs", nn.Sigmoid(), 100),  # the probabilities round to 0 or 1
        (1, "probs", torch.sigmoid, 100),
        (1, "log_probs", nn.LogSigmoid(), 1),
        (3, "probs", nn.Softmax(-1), 1),
        (3, "probs", lambda z: z.softmax(-1), 1),
        (3, "log_probs", nn.LogSoftmax(-1), 1),
        (1, "probs", Net(lambda m, z: torch.cat([1 - (p := m.squash(z)), p], 1), squash=nn.Sigmoid()), 1),
    ],
)
def test_deeplift_is_the_same_with_a_last_sigmoid_or_softmax(outputs, output, ending, gain):
    x = series(4, 6)
    expected = gain * deeplift(plain_network(outputs=outputs), x)
    model = plain_network(lambda m, x: m.ending(gain * hidden_layers(m, x)), outputs, ending=ending)
    assert_allclose(deeplift(model, x, output=output), expected, atol=1e-5 * gain)


def test_deeplift_rescales_a_sigmoid_that_is_not_the_last_operation():
    model = two_layers(lambda m, x: hidden_layers(m, x).sigmoid(), inner=nn.Sigmoid(), outer=nn.Sigmoid())
    x = torch.tensor(3 * series(4, 6))
    change = hidden_layers(model, x) - hidden_layers(model, 0 * x)
    assert_allclose(deeplift(model, x, output="probs").sum((1, 2)), change.detach()[:, 0], atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_deeplift_refuses_what_it_cannot_follow():
    script = torch.jit.script(nn.Sequential(nn.Linear(D, H), nn.ReLU(), nn.Linear(H, 1)))
    with pytest.raises(ValueError, match="cannot reach the ReLU inside TorchScript"):
        deeplift(script, series(2, 6))
    branching = plain_network(lambda m, x: hidden_layers(m, x) if x.any() else x.sum((1, 2))[:, None])
    with pytest.raises(ValueError, match="takes another path"):
        deeplift(branching, series(2, 6))


def test_deeplift_leaves_another_threads_calls_alone():
    answers = []

    def run(m, x):
        if m.inner._forward_hooks:  # only while DeepLIFT is at work
            thread = threading.Thread(target=lambda: answers.append(m.inner(torch.tensor([-1.0, 2.0])).tolist()))
            thread.start()
            thread.join()
        return hidden_layers(m, x)

    x = series(2, 6)
    assert_allclose(deeplift(plain_network(run), x), deeplift(plain_network(), x))
    assert answers == [[0, 2], [0, 2]]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["lstm, 4 classes", "attention pooling"])  # the second would read any padding
def test_a_score_does_not_depend_on_neighbours_or_padding(method, name):
    explainer = quick(method, logits(MODELS[name][1]())).fit(series(8, seed=1))
    x = series(4, 9)
    lengths = [9, 4, 9, 1]
    together = explainer.attribute(x, lengths=lengths)
    for row, length in enumerate(lengths):
        with warnings.catch_warnings(action="ignore" if length == 1 else "error"):  # one step has no jump to score
            alone = explainer.attribute(x[[row], :length])
        assert_allclose(together.values[row, :length], alone.values[0], atol=1e-5)
        assert not together.values[row, length:].any()


@pytest.mark.parametrize(
    "method", ["AFO", "DeepLift", "Dynamask", "FIT", "IntegratedGradients", "TIMING", "WeightedJump"]
)
@pytest.mark.parametrize("seed", range(2))
def test_scores_are_the_same_in_any_units(method, seed, monkeypatch):
    for module in ("baselines.dynamask", "engines.sweep"):  # draws depend on a series' bytes: hold them still
        monkeypatch.setattr(f"winordx.{module}.series_rng", lambda seed, steps: np.random.default_rng(seed))
    model = MODELS["gru"][1]().eval()
    units = np.random.default_rng(seed).permutation(np.array([1e-12, 1, 1e12], np.float32))
    rescaled = Net(lambda m, x: m.model(x / torch.tensor(units)), model=model)
    train = series(10, 6, seed=1)
    x = series(2, 6, seed=seed)
    expected = quick(method, model).fit(train).attribute(x).values
    values = quick(method, logits(rescaled)).fit(train * units).attribute(x * units).values
    assert_allclose(values, expected, atol=2e-3 * np.abs(expected).max())


class WithExtras(nn.Module):
    """A GRU that also takes a weight for each cell, and a number for each series."""

    def __init__(self):
        super().__init__()
        self.model = MODELS["gru"][1]()

    def forward(self, x, weights, age):
        return self.model(x * weights) + age[:, None, None]


@pytest.mark.parametrize("method", METHODS)
def test_per_step_and_static_extras(method):
    model = WithExtras().eval()
    x = series(2, 6)
    weights = np.abs(series(2, 6, seed=1))
    age = np.array([0.5, -1], np.float32)
    for row, length in enumerate([6, 4]):
        extras = {"weights": wx.PerStep(weights), "age": age}
        row_extras = {"weights": wx.PerStep(weights[[row]]), "age": age[[row]]}
        explainer = quick(method, logits(model)).fit(x[[row]], lengths=[length], extras=row_extras)
        values = explainer.attribute(x, lengths=[6, 4], extras=extras).values

        def plain(z, row=row):
            steps = np.minimum(np.arange(z.shape[1]), 5)
            return model(z, torch.tensor(weights[row, steps]), torch.tensor(age[[row]]))

        alone = x[[row], :length]
        expected = quick(method, logits(plain)).fit(alone).attribute(alone).values
        assert_allclose(values[row, :length], expected[0], atol=1e-5)


def test_an_occluded_cell_is_marked_as_removed():
    model = wx.Predictor(lambda x, seen: (x * seen).sum(2), output="values")
    x = series(2, 5)
    exp = wx.baselines.FO(model).attribute(x, extras={"seen": wx.PerStep(np.ones_like(x), removed=0)})
    assert_allclose(exp.values, np.abs(x), atol=1e-5)


def with_codes(count, seed):
    """Series whose feature 1 holds the codes 1, 3 and 4."""
    x = series(count, 6, seed=seed)
    x[..., 1] = np.random.default_rng(seed).choice([1, 3, 4], x.shape[:2])
    return x


def embedding_model(seen):
    def run(m, x):
        seen.update(x[..., 1].detach().unique().tolist())
        return m.head(m.rnn(x[..., [0, 2]])[0] + m.table(x[..., 1].long()))

    return Net(run, rnn=nn.GRU(2, H, batch_first=True), table=nn.Embedding(5, H))


@pytest.mark.parametrize("method", METHODS)
def test_no_replacement_is_a_code_that_training_lacked(method):
    seen = set()
    explainer = quick(method, logits(embedding_model(seen)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        values = explainer.fit(with_codes(10, 1), categorical=[1]).attribute(with_codes(3, 0)).values
    assert seen == {1, 3, 4}
    said = [str(warning.message) for warning in caught]
    if method in NEED_GRADIENTS:
        assert len(said) == 1 and "leaves categorical features as they are and scores them 0: 'feature 1'" in said[0]
        assert not values[..., 1].any() and values[..., 0].any()
    else:
        assert not said and values[..., 1].any()


@pytest.mark.filterwarnings("ignore:.*leaves categorical features")
@pytest.mark.parametrize("method", ["DeepLift", "IntegratedGradients"])
def test_a_gradient_method_treats_codes_as_a_fixed_input(method):
    model = embedding_model(set())
    x = with_codes(2, 0)
    signed = quick(method, logits(model)).fit(x, categorical=[1]).attribute(x).signed
    plain = logits(lambda z, codes: model(torch.stack([z[..., 0], codes, z[..., 1]], -1)))
    expected = quick(method, plain).attribute(x[..., [0, 2]], extras={"codes": wx.PerStep(x[..., 1])}).signed
    assert_allclose(signed[..., [0, 2]], expected, atol=1e-6)


def test_fo_draws_each_code_equally_often():
    model = wx.Predictor(lambda x: x[..., 1], output="values")
    x = with_codes(1, 0)
    values = wx.baselines.FO(model, samples=3000).fit(with_codes(10, 1), categorical=[1]).attribute(x).values
    assert_allclose(values[..., 1], np.abs(x[..., [1]] - [1, 3, 4]).mean(-1), rtol=0.1)


def test_gradient_methods_refuse_data_of_codes_alone():
    codes = with_codes(2, 0)[..., [1]]
    explainer = wx.baselines.TIMING(logits(lambda x: x.sum((1, 2)))).fit(codes, categorical=[0])
    with pytest.raises(ValueError, match="categorical features, here all, have none"):
        explainer.attribute(codes)


@pytest.mark.parametrize("method", TARGETED)
def test_a_target_by_name(method):
    model = MODELS["lstm, 4 classes"][1]()
    x = series(8, 5)
    by_index = quick(method, model, target=2).fit(x).attribute(x[:2]).values
    model.classes_ = ["a", "b", "c", "d"]
    assert_allclose(quick(method, model, target="c").fit(x).attribute(x[:2]).values, by_index)
    assert not np.allclose(quick(method, model, target="a").fit(x).attribute(x[:2]).values, by_index)


@pytest.mark.parametrize("method", [method for method in TARGETED if method != "FIT"])
def test_a_target_of_horizon_and_variable(method):
    layer = nn.Linear(D, 8)
    forecaster = wx.Predictor(lambda x: layer(x.sum(1)).tanh().unflatten(1, (4, 2)), output="values")
    plain = wx.Predictor(lambda x: layer(x.sum(1)).tanh()[:, 5], output="values")
    x = series(3, 5)
    expected = quick(method, plain).fit(x).attribute(x).values
    assert_allclose(quick(method, forecaster, target=(2, 1)).fit(x).attribute(x).values, expected, atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_a_fixed_batch_size(method):
    def run(m, x):
        assert len(x) == 4
        return hidden_layers(m, x)

    x = series(5, 4)
    fixed = wx.Predictor(plain_network(run), output="logits", batch_size=4)
    expected = quick(method, logits(plain_network())).fit(x).attribute(x).values
    assert_allclose(quick(method, fixed).fit(x).attribute(x).values, expected, atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("side", ["end", "front"])
def test_a_padded_window(method, side):
    window = nn.Sequential(nn.Flatten(), nn.Linear(6 * D, H), nn.Tanh(), nn.Linear(H, 1))

    def plain(x):
        missing = 6 - x.shape[1]
        return window(nn.functional.pad(x, (0, 0, 0, missing) if side == "end" else (0, 0, missing, 0)))

    x = series(5, 5)
    ragged = {"lengths": [5, 3, 5, 4, 2]}
    padded = wx.Predictor(window, output="logits", context=6, pad=side)
    expected = quick(method, logits(plain)).fit(x).attribute(x, **ragged).values
    assert_allclose(quick(method, padded).fit(x).attribute(x, **ragged).values, expected, atol=1e-5)


@pytest.mark.parametrize("method", ["AFO", "Dynamask", "TIMING"])
def test_the_progress_bar_reaches_its_end(method, capsys):
    x = series(3, 5)
    quick(method, MODELS["gru"][1]()).fit(x).attribute(x, progress=True)
    assert f"{method}: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("method", METHODS)
def test_no_float64_reaches_a_device(method, monkeypatch):
    model = MODELS["lstm, 4 classes"][1]()
    x = series(2, 5).astype(np.float64)
    explainer = quick(method, model).fit(series(8, 5))
    expected = explainer.attribute(x).values
    with as_a_device(monkeypatch):
        exp = explainer.attribute(x)
        wx.evaluate(model, x, {"mine": exp}, strategies=["mean"], k=1)
    assert_allclose(exp.values, expected, atol=1e-6)
