"""Every method reads outputs as they are meant, a hint works when followed, and no global setting matters."""

import random
import subprocess
import sys
import types
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sklearn.cluster import KMeans
from sklearn.covariance import EllipticEnvelope
from sklearn.ensemble import IsolationForest
from sklearn.linear_model import RidgeClassifier
from sklearn.neighbors import LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM
from torch import nn
from zoo import D, H, Net, gru, plain, series

import winordx as wx
from winordx import Predictor
from winordx.calling.borrowing import plain_torch
from winordx.engines import cells
from winordx.games.references import PROBE_ROWS

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*so FO scores them 0")

METHODS = {
    "Contributions": lambda model, x, **options: wx.Contributions(model, baseline=0.0, **options).attribute(x).signed,
    "OrdShap": lambda model, x, **options: wx.OrdShap(model, baseline=0.0, **options).attribute(x).value,
    "WinIT": lambda model, x, **options: wx.WinIT(model, generator="carry", **options).attribute(x, at=-1).signed,
    "FO": lambda model, x, **options: wx.baselines.FO(model, **options).attribute(x).values,
}
every_method = pytest.mark.parametrize("explain", METHODS.values(), ids=METHODS)


def contributions(model, x, **options):
    return wx.Contributions(model, baseline=0.0, **options).attribute(x)


def refusal(explain, *arguments, **options):
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError) as raised:
        explain(*arguments, **options)
    return str(raised.value)


WINDOWS = series(60, 2).astype(float)
ROWS = WINDOWS.reshape(60, -1)
DETECTORS = [
    IsolationForest(n_estimators=5, random_state=0),
    make_pipeline(StandardScaler(), OneClassSVM()),
    EllipticEnvelope(random_state=0),
    LocalOutlierFactor(novelty=True),
]


@every_method
@pytest.mark.parametrize("detector", DETECTORS, ids=["forest", "pipeline", "envelope", "neighbours"])
def test_an_outlier_detector_is_explained_by_its_score(explain, detector):
    detector.fit(ROWS)
    by_hand = Predictor(lambda x: detector.decision_function(x.reshape(len(x), -1)), output="values", context=2)
    found = explain(Predictor(detector, context=2), WINDOWS[:1])
    assert found.any()
    assert_allclose(found, explain(by_hand, WINDOWS[:1]), atol=1e-6)


@pytest.mark.parametrize(
    ("estimator", "method"), [(KMeans(2, random_state=0), "transform"), (OneClassSVM(nu=0.01), "decision_function")]
)
def test_clusters_and_flags_are_refused_with_a_method_that_works(estimator, method):
    message = refusal(contributions, Predictor(estimator.fit(ROWS).predict, context=2), WINDOWS[:1])
    assert f"Predictor(model.{method}, output='values')" in message
    finer = Predictor(getattr(estimator, method), output="values", context=2, per_step=False)
    assert_allclose(contributions(finer, WINDOWS[:1], target=0).output, getattr(estimator, method)(ROWS[:1]).ravel()[0])


def test_a_classifier_of_labels_is_told_only_of_a_method_that_it_has():
    with pytest.warns(UserWarning) as caught:
        contributions(Predictor(RidgeClassifier().fit(ROWS, ROWS[:, 0] > 0), context=2), WINDOWS[:1])
    assert "model.decision_function, output='logits'" in str(caught[0].message)


def three_logits(x):
    return torch.as_tensor(x).cumsum(1)[:, -1] - 40


def with_a_fourth(value):
    return lambda x: nn.functional.pad(three_logits(x), (0, 1), value=value)


@pytest.mark.parametrize(
    "explain",
    [
        *METHODS.values(),
        lambda model, x: wx.WinIT(model, generator="carry", distance="kl", window=2).attribute(x).values,
        lambda model, x: wx.WinIT(model, generator="carry", distance="js", window=2, target=1).attribute(x).values,
        lambda model, x: wx.baselines.IntegratedGradients(model).attribute(x).signed,
    ],
)
@pytest.mark.parametrize("value", [-torch.inf, -1e9])
def test_a_class_that_is_ruled_out_changes_nothing(explain, value):
    x = series(2, 2)
    expected = explain(Predictor(three_logits, output="logits"), x)
    assert_allclose(explain(Predictor(with_a_fourth(value), output="logits"), x), expected, atol=1e-5)


def test_gradients_pass_a_class_that_is_ruled_out():
    model = Predictor(with_a_fourth(-torch.inf), output="logits")
    x = series(1, 12)
    why = contributions(model, x, method="gradients", target=0, versus=1)
    assert_allclose(why.signed, x * [1, -1, 0], atol=1e-4)


@pytest.mark.parametrize(("output", "value"), [("values", -torch.inf), ("logits", torch.inf), ("logits", torch.nan)])
def test_other_infinities_are_refused(output, value):
    assert "for finite input" in refusal(contributions, Predictor(with_a_fourth(value), output=output), series(1, 2))


def test_a_large_mask_does_not_hide_that_series_mix():
    mixing = Predictor(lambda x: with_a_fourth(-1e9)(x - x.mean(0)), output="logits", inputs="torch")
    assert "depends on the other series" in refusal(contributions, mixing, series(3, 4))


def test_a_large_mask_does_not_let_a_wrong_route_pass():
    def leaky(m, x):
        logits = m.head(m.rnn(x)[0]) + x.cumsum(1)[..., :1]
        return torch.cat([logits, -logits, torch.full_like(logits, -1e9)], -1)

    model = Predictor(Net(leaky, rnn=gru()), output="logits")
    with warnings.catch_warnings(action="ignore"):
        found = [
            wx.WinIT(model, generator="carry", window=3, engine=name).attribute(series(2, 8))
            for name in ("auto", "prefix")
        ]
    assert_allclose(found[0].values, found[1].values, atol=1e-5)


class Frames(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.convolution = nn.Conv1d(D, classes, 2, stride=2)

    def forward(self, x):
        return self.convolution(x.mT).mT


@every_method
@pytest.mark.parametrize(("classes", "cause"), [(3, "which axis holds the classes"), (1, "they are not classes")])
def test_the_logits_of_several_frames_never_share_a_softmax(explain, classes, cause):
    assert cause in refusal(explain, Predictor(Frames(classes), output="logits", context=4), series(2, 4))


def test_the_advice_for_frames_gives_the_frames_own_probability():
    model, x = Frames(3), series(1, 4)
    advised = Predictor(model, output="log_probs", context=4, select=lambda y: torch.as_tensor(y).log_softmax(-1))
    why = contributions(advised, x, target=(1, 2), scale="output")
    assert_allclose(why.output, model(torch.tensor(x)).softmax(-1)[0, 1, 2].item(), rtol=1e-5)
    assert why.output_names[0] == "output (1, 2)"
    assert not why.signed[0, :2].any() and why.signed[0, 2:].all()


@every_method
@pytest.mark.parametrize("variables", [1, 2])
def test_a_forecast_as_long_as_its_history_is_a_forecast(explain, variables):
    weights = torch.randn(4, 4)

    def forecast(x):
        return weights @ x[..., :variables]

    x = series(1, 4)
    target = (2, variables - 1)
    one_horizon = Predictor(lambda x: forecast(x)[:, 2, -1], output="values", context=4, inputs="torch")
    found = explain(Predictor(forecast, output="values", context=4, inputs="torch"), x, target=target)
    assert_allclose(found, explain(one_horizon, x), atol=1e-5)


def test_as_many_classes_as_steps():
    layer, x = nn.Sequential(nn.Flatten(), nn.Linear(4 * D, 4)), series(1, 4)
    assert "per_step=False" in refusal(contributions, Predictor(layer, output="logits", context=4), x)
    expected = contributions(Predictor(layer, output="logits", context=4, per_step=False), x)
    assert_allclose(contributions(nn.Sequential(layer, nn.Softmax(1)), x).signed, expected.signed, atol=1e-5)


@pytest.mark.parametrize("steps", [24, 30, 47, 48])
@pytest.mark.parametrize("fixed", [False, True])
def test_a_forecast_that_is_cut_from_the_end_of_the_history(steps, fixed):
    x = series(1, steps)
    naive = Predictor(lambda x: x[:, -24:, 0], output="values", context=steps if fixed else None)
    expected = np.zeros_like(x)
    expected[0, -21, 0] = x[0, -21, 0]
    why = contributions(naive, x, target=3)
    assert_allclose(why.signed, expected, atol=1e-6)
    assert why.meta["probe_calls"] + 2 <= PROBE_ROWS


def test_winit_asks_such_a_forecast_for_its_context():
    naive = Predictor(lambda x: x[:, -24:, 0], output="values")
    assert "context=" in refusal(METHODS["WinIT"], naive, series(1, 30), target=3)
    signed = METHODS["WinIT"](Predictor(naive.model, output="values", context=24), series(1, 30), target=3)
    assert signed[0, :10, 0].any() and not signed[0, 10:].any()


def sure_logits(x):
    return torch.as_tensor(x).double().sum(1) + torch.tensor([30.0, 0, -30])


@pytest.mark.parametrize(
    "explain",
    [
        lambda model, x: contributions(model, x, target=1, versus=2).signed,
        lambda model, x: contributions(model, x).signed,
        lambda model, x: wx.WinIT(model, generator="carry", distance="kl", window=2).attribute(x).values,
        lambda model, x: wx.baselines.FIT(model, epochs=1).fit(x).attribute(x).values,
    ],
)
@pytest.mark.parametrize(
    ("output", "form"),
    [("probs", lambda y: y.softmax(-1)), ("log_probs", lambda y: y.log_softmax(-1)), ("logits", lambda y: y - 1e5)],
)
def test_a_confident_model_is_not_clamped(explain, output, form):
    x = series(2, 3).astype(float)
    expected = explain(Predictor(sure_logits, output="logits", per_step=False), x)
    found = explain(Predictor(lambda x: form(sure_logits(x)), output=output, per_step=False), x)
    assert expected.any()
    assert_allclose(found, expected, atol=0.02 * np.abs(expected).max())


def test_gradients_pass_a_confident_sigmoid():
    x = series(1, 3).astype(float)
    model = Predictor(lambda x: (x.sum((1, 2)) - 30).sigmoid(), output="probs", inputs="torch")
    assert_allclose(wx.baselines.IntegratedGradients(model).attribute(x).signed, x, atol=1e-6)


def test_a_probability_of_zero_is_no_rival():
    def probabilities(x):
        return np.pad(softmax(x.sum(1)[:, :2] + np.array([30, 0]), axis=1), [(0, 0), (0, 1)])

    x = series(1, 2).astype(float)
    assert_allclose(contributions(Predictor(probabilities, inputs="numpy"), x).signed, x * [1, -1, 0], atol=1e-6)


def test_log_odds_that_were_lost_to_rounding_are_refused():
    model = Predictor(lambda x: expit(x.sum((1, 2))), output="probs", inputs="numpy")
    x = np.full((1, 2, 1), 25.0)
    assert "scale='output'" in refusal(contributions, model, x)
    assert_allclose(contributions(model, x, scale="output").signed, 0.25)


def channels_first():
    return nn.Sequential(
        nn.Conv1d(D, H, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(H, 1)
    )


@every_method
@pytest.mark.parametrize(
    ("make", "layout", "advice"),
    [
        (channels_first, "bft", "x.swapaxes(1, 2), and keep layout='bft'."),
        (channels_first, "btf", "x.swapaxes(1, 2), and pass layout='bft'."),
        (lambda: Net(plain, rnn=gru()), "btf", "x.swapaxes(1, 2)."),
    ],
)
def test_data_with_its_channels_first_is_to_be_transposed(explain, make, layout, advice):
    model, x = make(), series(2, 12).swapaxes(1, 2)
    message = refusal(explain, Predictor(model, output="logits", layout=layout), x)
    assert advice in message and "layout='btf'" not in message
    advised = Predictor(model, output="logits", layout="bft" if "bft" in advice else "btf")
    assert explain(advised, x.swapaxes(1, 2)).shape[1] == 12


def test_a_model_of_fixed_size_gets_both_readings():
    model = Predictor(lambda x: (x * torch.ones(D, 8)).sum((1, 2)), output="values", inputs="torch")
    message = refusal(contributions, model, series(2, 8))
    assert "layout='bft'), which is right if x has 8 steps" in message and "swapaxes" in message


DRAWS = {
    "torch.manual_seed(0)": lambda rows: torch.randn(rows).numpy(),
    "np.random.seed(0)": lambda rows: np.random.normal(size=rows),  # noqa: NPY002
    "random.seed(0)": lambda rows: np.array([random.random() for _ in range(rows)]),
}


@every_method
@pytest.mark.parametrize("statement", DRAWS)
def test_following_the_hints_for_a_sampler_gives_its_exact_scores(explain, statement):
    def sampled(x):
        return x.sum((1, 2)) + DRAWS[statement](len(x))

    def seeded(x):
        exec(statement)
        return sampled(x)

    def predictor(model, **options):
        return Predictor(model, output="values", inputs="numpy", context=2, **options)

    x = series(1, 2)
    assert f"with {statement}, and pass Predictor(model, batch_size=1)" in refusal(explain, predictor(sampled), x)
    assert "batch_size=1" in refusal(explain, predictor(seeded), x)
    assert_allclose(
        explain(predictor(seeded, batch_size=1), x), explain(predictor(lambda x: x.sum((1, 2))), x), atol=1e-5
    )


def test_no_seed_or_batch_size_is_advised_where_it_would_not_help():
    rng = np.random.default_rng(0)
    assert "seed(" not in refusal(contributions, Predictor(lambda x: rng.random(len(x)), output="values"), series(3, 2))
    mixing = Predictor(lambda x: (x - x.mean()).sum((1, 2)), output="values")
    assert "batch_size" not in refusal(contributions, mixing, series(3, 2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_outputs_that_cancel_to_rounding_are_not_taken_for_mixing(dtype):
    x = series(3, 16).astype(dtype)
    x -= x.mean(1, keepdims=True)

    def total(x):  # as a matrix product may, it adds up in an order that depends on the batch
        return x.sum((1, 2)) + np.finfo(dtype).eps * len(x)

    why = contributions(Predictor(total, output="values"), x)
    assert_allclose(why.signed, x, atol=1e-4)
    assert why.meta["probe_calls"] + 2 <= PROBE_ROWS


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


SETTINGS = {
    "float64": lambda: default_dtype(torch.float64),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "no gradients": lambda: torch.set_grad_enabled(False),
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_no_method_depends_on_a_global_setting(setting, dtype, tmp_path):
    model = wx.models.GRUClassifier(D, hidden=4).to(dtype).eval()
    x = series(8, 5)

    def scores():
        wx.models.GRUGenerator(epochs=1, hidden=4).fit(x).save(tmp_path / "generator.wx")
        learned = [
            wx.WinIT(model, generator=wx.load(tmp_path / "generator.wx")),
            wx.baselines.FIT(model, epochs=1).fit(x),
        ]
        assert all(explainer.attribute(x[:1]).values.any() for explainer in learned)  # their first weights may differ
        winit = wx.WinIT(model, generator="marginal", window=2, samples=2).fit(x)
        exp = winit.attribute(x[:1])
        baselines = wx.baselines
        others = [baselines.AFO(model), baselines.Dynamask(model, areas=[0.3], steps=3)]
        others += [baselines.IntegratedGradients(model), baselines.GradientShap(model), baselines.DeepLift(model)]
        return [
            exp.values,
            np.array([(episode.start, episode.end) for episode in winit.episodes(exp)]),
            wx.OrdShap(model).fit(x).attribute(x[:1]).value,
            *(explainer.fit(x).attribute(x[:1]).values for explainer in [wx.Contributions(model), *others]),
        ]

    expected = scores()
    with SETTINGS[setting]():
        found = scores()
    for number, (ours, theirs) in enumerate(zip(found, expected)):
        assert_allclose(ours, theirs, atol=1e-5, err_msg=f"result {number}")


CUDNN_FLAGS = """
import torch
from winordx.calling.borrowing import plain_torch

cudnn = torch.backends.cudnn

def state():
    return cudnn.allow_tf32, cudnn.set_flags, [part.fp32_precision for part in (torch.backends, cudnn, cudnn.conv)]

before = state()
with plain_torch(torch.device("cuda")):
    for _ in range(2):
        with cudnn.flags(enabled=False):
            assert not cudnn.enabled
        assert cudnn.conv.fp32_precision == "ieee"
assert state() == before
"""
has_precision_tree = pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs PyTorch 2.9")


@has_precision_tree
def test_a_model_may_use_cudnn_flags():
    done = subprocess.run([sys.executable, "-c", CUDNN_FLAGS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@has_precision_tree
def test_cudnns_recurrent_layers_are_exact_where_a_submodule_hides_their_setting(monkeypatch):
    setting = torch.backends.cudnn.rnn
    before = setting.fp32_precision
    monkeypatch.setattr(torch.backends.cudnn, "rnn", types.ModuleType("rnn"))
    with plain_torch(torch.device("cuda")):
        assert setting.fp32_precision in ("ieee", "none")
    assert setting.fp32_precision == before


def test_a_compiler_may_have_a_windows_path(monkeypatch):
    commands = []

    def run(command, **options):
        commands.append(command)
        raise FileNotFoundError

    monkeypatch.setattr(cells, "os", types.SimpleNamespace(sep="\\"))
    monkeypatch.setattr(cells.subprocess, "run", run)
    cells._compiled.__wrapped__(r'"C:\Program Files\tools\gcc.exe" -m64')
    assert commands[0][:2] == ["C:/Program Files/tools/gcc.exe", "-m64"]
