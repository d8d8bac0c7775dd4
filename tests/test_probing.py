"""How a model is read does not depend on luck, and what is said about a failure is true."""

import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from torch import nn
from zoo import D, H, Net, gru, logits, plain, series

import winordx as wx
from winordx import Predictor


def winit(model, x=None, **options):
    return wx.WinIT(model, generator="carry", window=3).attribute(series(3, 8) if x is None else x, **options)


def message_of(model, x=None, **options):
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError) as raised:
        winit(model, x, **options)
    return str(raised.value)


def broken(x):
    raise KeyError("no such ward 12")


@pytest.mark.parametrize(
    ("make", "hint"),
    [
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(8 * D, 1)), "context=8"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(20 * D, 1)), "context=20"),
        (lambda: Net(lambda m, x: m.head(m.rnn(x, torch.zeros(1, 1, H))[0]), rnn=gru()), "batch_size=1"),
        (lambda: Net(lambda m, x: m.head(m.rnn(x, torch.zeros(1, 32, H))[0]), rnn=gru()), "batch_size=32"),
        (lambda: Net(plain, rnn=gru(5)), "5 features, but x has 3"),
        (lambda: Net(lambda m, x: m.head(m.conv(x).mean(2)), conv=nn.Conv1d(D, H, 1)), "layout='bft'"),
        (lambda: broken, None),
    ],
)
def test_a_failure_gets_the_models_own_error_and_only_the_true_hint(make, hint):
    message = message_of(logits(make()))
    assert "Error: " in message
    named = [option for option in ("context=", "batch_size=", "layout=", "features, but") if option in message]
    assert len(named) == (hint is not None) and (hint or "no such ward 12") in message


@pytest.mark.parametrize("alarm", [lambda x: x[:, -3:-1, 0].amax(1), lambda x: x[:, :2, 0].amax(1) + x[:, 2, 0]])
@pytest.mark.parametrize("steps", [3, 12])
def test_a_model_that_only_wants_more_steps_is_not_told_to_transpose(alarm, steps):
    x = np.arange(steps, dtype=float).reshape(1, steps, 1)
    message = message_of(Predictor(alarm, output="values"), x)
    assert f"context={steps}" in message and "transpose" not in message and "layout=" not in message
    exp = winit(Predictor(alarm, output="values", context=steps), x, at=-1)
    assert exp.predictions[0, -1, 0] == alarm(torch.tensor(x)).item()


def test_a_model_that_two_cures_make_run_is_told_both():
    message = message_of(Predictor(lambda x: (x[:, 0] * x[:, 1]).sum(1), output="values"), series(2, 20, 2))
    assert "context=20" in message and "pass layout='bft' instead" in message


def test_an_unmarked_mask_is_named_as_the_cause():
    model = logits(lambda x, mask: (x * mask).sum((1, 2)))
    assert "PerStep" in message_of(model, series(3, 12), extras={"mask": series(3, 12)})


@pytest.mark.parametrize("units", [1, 1e-12])
def test_series_that_mix_are_noticed_though_they_start_flat(units):
    layer = nn.TransformerEncoderLayer(H, 2, 16, dropout=0)  # takes time first
    model = Net(lambda m, x: units * m.head(m.layer(m.embed(x))), embed=nn.Linear(D, H), layer=layer)
    x = series(4, 20)
    x[:, :10] = 0
    assert "layout='tbf'" in message_of(Predictor(model, output="values"), x)


def test_noise_is_noticed_in_any_units():
    assert "it is random" in message_of(Predictor(lambda x: 1e-12 * torch.rand(len(x)), output="values"))


def test_rounded_probabilities_are_classes_whichever_series_are_probed():
    def served(x):
        return torch.as_tensor(x)[:, -1].softmax(-1).numpy().round(3)

    x = series(12, 4)
    assert (np.abs(served(x).sum(1) - 1) > 5e-4).any()
    explainer = wx.WinIT(served, generator="carry", distance="kl")
    together = explainer.attribute(x).values
    for row in range(len(x)):
        assert_allclose(explainer.attribute(x[[row]]).values[0], together[row], atol=1e-6)


def test_a_price_is_not_read_as_a_logit():
    message = message_of(lambda x: x[:, -1, 0], 100 + series(3, 8))
    assert "output='values'" in message


def test_a_numpy_function_around_torch():
    network = Net(plain, rnn=gru()).requires_grad_(False)

    def predict(x):
        return np.array(network(torch.as_tensor(x)))

    for inputs in ("numpy", "auto"):
        wrapped = Predictor(predict, output="logits", inputs=inputs)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "__array", DeprecationWarning)
            assert_allclose(winit(wrapped).values, winit(logits(network)).values, atol=1e-6)


WINDOWS = series(90, 2).astype(float)
ROWS = WINDOWS.reshape(90, -1)
GRADES = np.digitize(WINDOWS[:, -1, 0], [-0.5, 0.5])


def last_prediction(model, **options):
    return wx.WinIT(Predictor(model, context=2), generator="marginal", **options).fit(WINDOWS).attribute(WINDOWS, at=-1)


@pytest.mark.parametrize("labels", [[0, 50, 1], ["low", "mid", "high"]])
def test_labels_are_classes_and_never_quantities(labels):
    classifier = SVC().fit(ROWS, np.array(labels)[GRADES])
    with pytest.warns(UserWarning, match="only labels"):
        exp = last_prediction(classifier)
    assert (classifier.classes_[exp.predictions[:, -1].argmax(1)] == classifier.predict(ROWS)).all()
    assert set(np.unique(exp.values)) <= {-2, 0, 2} and exp.values.any()  # a flipped label moves two probabilities by 1


def test_whole_numbers_from_a_function_are_not_guessed_at():
    assert "may be class labels" in message_of(lambda x: 2 + (x[:, -1, 0] > 0) * 1)


def test_a_target_that_is_also_a_label():
    classifier = LogisticRegression().fit(ROWS, GRADES + 1)
    first_class = last_prediction(classifier, target="1")
    assert first_class.meta["classes"] == ["1", "2", "3"]
    assert_allclose(first_class.values, last_prediction(classifier, target=0).values)
    with pytest.warns(UserWarning, match="it means class '2'.*target='1'"):
        last_prediction(classifier, target=1)
    with pytest.raises(ValueError, match="target='3'"):
        last_prediction(classifier, target=3)


def test_a_pipeline_that_picks_columns_by_name():
    table = pd.DataFrame(ROWS).add_prefix("cell ")
    by_name = make_pipeline(make_column_transformer((StandardScaler(), list(table))), LogisticRegression())
    by_place = make_pipeline(StandardScaler(), LogisticRegression())
    ours, theirs = last_prediction(by_name.fit(table, GRADES)), last_prediction(by_place.fit(ROWS, GRADES))
    assert_allclose(ours.values, theirs.values, atol=1e-6)


class Cumulative(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(D, 1)

    def forward(self, x):
        return self.layer(x).cumsum(1)


def exported():
    any_size = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    return torch.export.export(Cumulative(), (torch.tensor(series(4, 8)),), dynamic_shapes=(any_size,))


def normalised(how):
    model = Cumulative()
    how(model.layer)
    return model


def in_inference_mode():
    with torch.inference_mode():
        return Cumulative()


DRESSED = {
    "exported": exported,
    "exported module": lambda: exported().module(),
    "frozen": lambda: torch.jit.freeze(torch.jit.script(Cumulative().eval())),
    "old weight norm": lambda: normalised(nn.utils.weight_norm),
    "weight norm": lambda: normalised(nn.utils.parametrizations.weight_norm),
    "DataParallel": lambda: nn.DataParallel(Cumulative()),
    "compiled": lambda: torch.compile(Cumulative(), backend="eager"),
    "built in inference mode": in_inference_mode,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", DRESSED)
def test_pytorchs_wrappers_work_with_workers_too(name):
    model = logits(DRESSED[name]())
    expected = winit(logits(Cumulative())).values
    for n_jobs in (None, 2):
        assert_allclose(winit(model, n_jobs=n_jobs).values, expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_weight_normed_model_can_be_copied_to_another_precision():
    half = normalised(nn.utils.weight_norm).bfloat16()
    assert_allclose(winit(logits(half)).values, winit(logits(Cumulative())).values, atol=0.02)


def test_an_export_of_fixed_shape():
    program = torch.export.export(Cumulative(), (torch.tensor(series(4, 8)),))
    assert "batch_size=4" in message_of(logits(program))
    fixed = Predictor(program, output="logits", batch_size=4, context=8, pad="end", per_step=True)
    assert_allclose(winit(fixed).values, winit(logits(Cumulative())).values, atol=1e-5)


@pytest.mark.parametrize("setting", [lambda: torch.autocast("cpu", torch.bfloat16), torch.inference_mode])
def test_the_callers_autocast_or_inference_mode_changes_nothing(setting):
    model = logits(Net(plain, rnn=gru()))

    def explain():
        x = series(8, 6)
        generator = wx.models.GRUGenerator(epochs=1, hidden=4)
        explainers = [wx.WinIT(model, generator=generator, window=2), wx.baselines.IntegratedGradients(model)]
        return [explainer.fit(x).attribute(x[:2]).values for explainer in explainers]

    expected = explain()
    with setting():
        assert_allclose(explain(), expected, atol=1e-7)


def test_autocast_inside_the_model_draws_a_warning():
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return m.head(x.repeat(1, 1, 3)[..., :H])

    with pytest.warns(UserWarning, match="rounding noise"):
        winit(logits(Net(forward)))


PRECISION_CHECK = """
import os, torch, winordx as wx
from winordx.calling.borrowing import plain_torch

backends = torch.backends
settings = [backends, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
settings += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]

def state():
    return [setting.fp32_precision for setting in settings]

def states_after(statement, explain):
    exec(statement)
    if explain:
        wx.WinIT(wx.models.GRUClassifier(1, hidden=2), generator="carry", window=2).attribute(torch.randn(2, 4, 1))
        for kind, exact in [("cuda", slice(2, 5)), ("cpu", slice(5, 8))]:
            with plain_torch(torch.device(kind)):
                assert set(state()[exact]) <= {"none", "ieee"}, state()
    now = state()
    if not backends.flags_frozen():
        backends.fp32_precision = "ieee"  # reaches only what nobody has pinned
    return now, state()

for statement in [
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.set_float32_matmul_precision('medium')",
    "backends.cudnn.allow_tf32 = False",
]:
    for explain in (False, True):
        if os.fork() == 0:
            print(statement, states_after(statement, explain), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0, statement
"""


@pytest.mark.skipif(sys.platform != "linux" or not hasattr(torch.backends, "fp32_precision"), reason="needs fork")
def test_any_setting_of_float32_precision_is_left_as_it_was():
    done = subprocess.run([sys.executable, "-c", PRECISION_CHECK], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert len(lines) == 14 and lines[0::2] == lines[1::2]
