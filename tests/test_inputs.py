"""Models that take more than one clean array. Each gives the scores of a plain model that computes the same."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn.functional import pad

import winordx as wx
from winordx import PerStep, Predictor

STEPS = 6
X = np.random.default_rng(0).normal(size=(3, STEPS, 2)).astype("float32")
LENGTHS = np.array([6, 4, 5])

METHODS = {
    "WinIT": lambda model, **options: wx.WinIT(model, generator="marginal", window=3, **options),
    "OrdShap": lambda model, **options: wx.OrdShap(model, budget=300, **options),
    "Contributions": lambda model, **options: wx.Contributions(model, budget=200, **options),
    "FO": wx.baselines.FO,
    "IG": wx.baselines.IntegratedGradients,
}


@pytest.fixture(params=METHODS)
def method(request):
    return METHODS[request.param]


def scores(explainer, x=X, **options):
    result = explainer.fit(X).attribute(x, progress=False, **options)
    values = result.value if isinstance(result, wx.OrderExplanation) else result.values
    assert values.any()
    return values


class Network(nn.Module):
    """A GRU and a head of three classes, called as `run` says."""

    def __init__(self, run=None):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = nn.GRU(2, 8, batch_first=True)
        self.head = nn.Linear(8, 3)
        self.run = run or Network.last

    def every_step(self, x):
        return 5 * self.head(self.rnn(x)[0])

    def last(self, x):
        return self.every_step(x)[:, -1]

    def forward(self, x, **extras):
        return self.run(self, x, **extras)


def logits(model, **options):
    return Predictor(model, output="logits", **options)


def at_last_real_step(network, x, lengths):
    return network.every_step(x)[torch.arange(len(x)), lengths - 1]


class TakesLengths(Network):
    def forward(self, x, lengths):
        return at_last_real_step(self, x, lengths)


def takes_seq_lens():
    return Network(lambda network, x, seq_lens: at_last_real_step(network, x, seq_lens))


def test_lengths_under_any_name_and_among_the_extras(method):
    plain = scores(method(logits(Network())), lengths=LENGTHS)
    renamed = logits(takes_seq_lens(), lengths_as="seq_lens")
    for model, given in [
        (logits(TakesLengths()), {"extras": {"lengths": LENGTHS}}),
        (renamed, {"lengths": LENGTHS}),
        (renamed, {"lengths": LENGTHS, "extras": {"seq_lens": LENGTHS}}),
    ]:
        assert_allclose(scores(method(model), **given), plain, atol=1e-5)


def test_an_extra_that_only_shares_the_name_of_the_lengths_is_not_overwritten():
    def volume(x, lengths):
        return x.sum((1, 2)) * lengths

    metres = {"lengths": np.array([0.5, 2.5, 30.0])}
    with pytest.raises(ValueError, match="lengths_as=None"):
        wx.Contributions(Predictor(volume, output="values"), baseline=0.0).attribute(X, extras=metres)
    why = wx.Contributions(Predictor(volume, output="values", lengths_as=None), baseline=0.0).attribute(
        X, extras=metres
    )
    assert_allclose(why.signed, X * metres["lengths"][:, None, None], rtol=1e-3, atol=1e-4)


def test_lengths_that_disagree_or_go_by_an_untold_name():
    with pytest.raises(ValueError, match="differs from the lengths"):
        scores(METHODS["WinIT"](logits(TakesLengths())), lengths=LENGTHS, extras={"lengths": [6, 6, 5]})
    with pytest.raises(ValueError, match="lengths_as='seq_lens'"):
        scores(METHODS["WinIT"](logits(takes_seq_lens())), lengths=LENGTHS, extras={"seq_lens": LENGTHS})


@pytest.mark.parametrize("side", ["end", "front"])
def test_a_padded_window(method, side):
    torch.manual_seed(0)
    fixed = nn.Sequential(nn.Flatten(), nn.Linear(STEPS * 2, 8), nn.Tanh(), nn.Linear(8, 1))

    def pads_for_itself(x):
        missing = STEPS - x.shape[1]
        return fixed(pad(x, (0, 0, 0, missing) if side == "end" else (0, 0, missing, 0), value=-1.0))

    padded = scores(method(logits(fixed, context=STEPS, pad=side, pad_value=-1)), lengths=LENGTHS)
    assert_allclose(padded, scores(method(logits(pads_for_itself, inputs="torch")), lengths=LENGTHS), atol=1e-5)
    assert not padded[1, 4:].any()


def test_a_window_padded_at_the_end_is_read_at_its_last_real_step(method):
    plain = scores(method(logits(Network())), lengths=LENGTHS)
    for model in (Network(Network.every_step), TakesLengths()):
        assert_allclose(scores(method(logits(model, context=STEPS, pad="end")), lengths=LENGTHS), plain, atol=1e-5)


def with_state_for(size):
    def run(network, x):
        return (5 * network.head(network.rnn(x, torch.zeros(1, size, 8))[1][-1])).squeeze()

    return Network(run)


@pytest.mark.parametrize("size", [1, 3, 16])  # 3 is also the number of classes
def test_a_fixed_batch_size(method, size):
    fixed = logits(with_state_for(size), batch_size=size)
    assert_allclose(scores(method(fixed), X[:2]), scores(method(logits(Network())), X[:2]), atol=1e-5)


def test_targets_by_name_and_by_horizon_and_variable(method):
    named = Network()
    named.classes_ = np.array(["well", "ill", "gone"])
    assert_allclose(scores(method(logits(named), target="ill")), scores(method(logits(Network()), target=1)), atol=1e-6)
    with pytest.raises(ValueError, match="'dead' is not among the classes"):
        scores(method(logits(named), target="dead"))

    def forecast(network, x):  # (series, 3 horizons, 2 variables)
        return torch.stack([network.last(x), network.last(x).square()], 2)

    of_many = method(Predictor(Network(forecast), output="values"), target=(2, 1))
    of_one = method(Predictor(Network(lambda network, x: network.last(x)[:, 2].square()), output="values"))
    assert_allclose(scores(of_many), scores(of_one), atol=1e-5)


def test_a_per_step_extra_equals_a_feature_that_is_never_removed():
    gaps = np.random.default_rng(1).uniform(1, 3, (3, STEPS, 1)).astype("float32")
    with_gaps = logits(Network(lambda network, x, gaps: network.last(x / gaps)))
    order = wx.OrdShap(with_gaps, baseline=0.0).attribute(X, extras={"gaps": PerStep(gaps)}, block=2)
    plain = wx.OrdShap(logits(Network()), baseline=0.0).attribute(X / gaps, block=2)
    assert_allclose(order.gamma, plain.gamma, atol=1e-5)

    with pytest.raises(ValueError, match=r"extras\['gaps'\].*PerStep"):
        wx.OrdShap(with_gaps, baseline=0.0).attribute(X, extras={"gaps": gaps}, block=2)


@pytest.mark.parametrize(
    ("wrong", "error"),
    [
        (PerStep(X[:, :5]), "first two axes"),
        (PerStep(X[:2]), "one row for each of the 3 series"),
        (PerStep(X[..., 0], removed=0), "an entry for each cell"),
        (PerStep(X > 0, removed=0.5), "cannot hold removed=0.5"),
        (PerStep([X[0], X[1, :2], X[2]]), "2 steps for series 1"),
        (X[:, 0, :1].repeat(5, 1), r"of shape \(2, 5\)"),
    ],
)
def test_a_wrong_shape_names_the_extra(wrong, error):
    model = logits(Network(lambda network, x, mask: network.last(x * mask)))
    with pytest.raises(ValueError, match=rf"extras\['mask'\].*{error}"):
        wx.WinIT(model, generator="carry").attribute(X, extras={"mask": wrong})


class Events(nn.Module):
    """Only event 2 raises the risk. The second feature is a count."""

    def __init__(self):
        super().__init__()
        self.risk = nn.Embedding.from_pretrained(torch.tensor([[0.0], [0], [4], [0], [0], [0]]))

    def forward(self, x):
        return self.risk(x[..., 0].long()).sum(1) - 2 + 0.01 * x[:, -1, 1:]


@pytest.mark.parametrize("categorical", [None, [0]])
@pytest.mark.parametrize("make", [wx.OrdShap, wx.Contributions, lambda model: wx.WinIT(model, generator="marginal")])
def test_codes_are_respected_whether_declared_or_not(make, categorical):
    rng = np.random.default_rng(0)
    train = np.stack([rng.choice([0, 1, 4, 5], (50, 5)), rng.poisson(3, (50, 5))], 2).astype("float32")
    stay = train[:1].copy()
    stay[0, 3, 0] = 2
    result = make(logits(Events())).fit(train, categorical=categorical).attribute(stay)
    by_step = result.value[0] if isinstance(result, wx.OrderExplanation) else result.values[0, :, 0]
    assert by_step[3] > 0.3 and np.abs(np.delete(by_step, 3)).max() < 0.05
