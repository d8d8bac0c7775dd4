"""One network behind many habits. Each gives the plain network's scores, on the route that the manual names."""

import copy
import json
import re
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from zoo import D, H, Net, Table, distribution, gru, oracle, series

import winordx as wx
from winordx import Predictor

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
T = 6


class Plain(nn.Module):
    def __init__(self, classes=T):  # as many classes as steps, so that shapes do not tell the axes apart
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.dropout, self.head = nn.LSTM(D, H, batch_first=True), nn.Dropout(0.5), nn.Linear(H, classes)
        for weight in self.parameters():  # exactly representable in half precision
            weight.data = (3 * weight.data).bfloat16().float()
        self.eval()

    def logits(self, x):
        return self.head(self.dropout(self.rnn(x)[0]))

    def forward(self, x):
        return self.logits(x)


def habit(forward, classes=T):
    return type("Habit", (Plain,), {"forward": forward})(classes)


def packed(m, x, lengths):
    states = m.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[0]
    return m.head(pad_packed_sequence(states, batch_first=True)[0])


def keeps_state(m, x):
    states, m.hidden = m.rnn(x, getattr(m, "hidden", None))
    return m.head(states)


def counts_in_a_buffer(m, x):
    m.calls += 1
    return m.logits(x) * m.calls


def counting():
    model = habit(counts_in_a_buffer)
    model.register_buffer("calls", torch.zeros(()))
    return model


def compiled_in_place():
    (model := Plain()).compile()
    return model


def in_numpy():
    model = Plain()
    return lambda x: model(torch.from_numpy(x)).softmax(-1).numpy()


def around_a_training_module():
    model = Plain().train()
    return lambda x: model(x).softmax(-1)


def own_state(m, x):
    zeros = torch.zeros(1, len(x), H)
    return m.head(m.rnn(x, (zeros, zeros))[0])


def with_hidden(m, x):
    states, hidden = m.rnn(x)
    return m.head(states), hidden


def scored(model, **options):
    return Predictor(model, output="logits", **options)


def soft(f):
    return lambda m, *args: f(m, *args).softmax(-1)


# The manual's row: (route, classes, the model as it is handed over)
KINDS = {
    "Logits of shape (B, T, K), also when T equals K": ("resume-tuned", T, lambda: scored(Plain())),
    "Shape (B, K)": ("resume-tuned", T, lambda: scored(habit(lambda m, x: m.logits(x)[:, -1]))),
    "Shape (B, 1, K)": ("resume-tuned", T, lambda: scored(habit(lambda m, x: m.logits(x)[:, -1:]))),
    "Shape (B, K, T)": ("resume-tuned", T, lambda: scored(habit(lambda m, x: m.logits(x).mT))),
    "Shape (B, T)": ("resume-tuned", 1, lambda: scored(habit(lambda m, x: m.logits(x)[..., 0], 1))),
    "Shape (B), by a bare squeeze()": (
        "resume-tuned",
        1,
        lambda: scored(habit(lambda m, x: m.logits(x)[:, -1].squeeze(), 1)),
    ),
    "Ends in a sigmoid": ("resume-tuned", 1, lambda: habit(lambda m, x: m.logits(x).sigmoid(), 1)),
    "Ends in a softmax": ("resume-tuned", T, lambda: habit(soft(Plain.logits))),
    "Ends in a log-softmax": ("resume-tuned", T, lambda: habit(lambda m, x: m.logits(x).log_softmax(-1))),
    "Returns (output, hidden)": ("resume-tuned", T, lambda: scored(habit(with_hidden))),
    "Returns a dict": (
        "resume-tuned",
        T,
        lambda: Predictor(habit(lambda m, x: {"a": x, "p": m.logits(x).softmax(-1)}), select="p"),
    ),
    "Returns an object with .logits": (
        "resume-tuned",
        T,
        lambda: scored(habit(lambda m, x: SimpleNamespace(logits=m.logits(x)))),
    ),
    "Takes time first": (
        "resume-tuned",
        T,
        lambda: Predictor(habit(soft(lambda m, x: m.logits(x.transpose(0, 1)).transpose(0, 1))), layout="tbf"),
    ),
    "Takes channels first": (
        "resume-tuned",
        T,
        lambda: Predictor(habit(soft(lambda m, x: m.logits(x.mT))), layout="bft"),
    ),
    "forward(x, lengths), with packed sequences": ("resume-tuned", T, lambda: scored(habit(packed))),
    "float64": ("resume-tuned", T, lambda: scored(Plain().double())),
    "bfloat16": ("resume-tuned", T, lambda: scored(Plain().bfloat16())),
    "Builds its own initial state": ("resume-tuned", T, lambda: scored(habit(own_state))),
    "Keeps its state between calls": ("resume-tuned", T, lambda: scored(habit(keeps_state))),
    "Changes a buffer in each call": ("resume-tuned", T, lambda: scored(counting())),
    "Left in training mode": ("resume-tuned", T, lambda: scored(Plain().train())),
    "torch.compile(model)": ("resume-tuned", T, lambda: scored(torch.compile(Plain()))),
    "model.compile()": ("resume-tuned", T, lambda: scored(compiled_in_place())),
    "TorchScript, scripted": ("causal", T, lambda: scored(torch.jit.script(Plain().train()))),
    "TorchScript, traced": (
        "causal",
        T,
        lambda: scored(torch.jit.trace(Plain(), torch.zeros(2, T, D), check_trace=False)),
    ),
    "A function around a module in training mode": ("resume-tuned", T, around_a_training_module),
    "A NumPy function around a module": ("resume-tuned", T, in_numpy),
}


@pytest.fixture(params=KINDS)
def kind(request):
    route, classes, make = KINDS[request.param]
    with warnings.catch_warnings(action="ignore"):  # tracing
        return SimpleNamespace(name=request.param, route=route, model=make(), plain=Plain(classes))


def test_winit(kind):
    x, generator = series(3, T), Table(T, 1, 3)
    exp = wx.WinIT(kind.model, window=3, generator=generator).attribute(x)
    assert_allclose(exp.by_lag, oracle(kind.plain, x, generator), atol=1e-5)
    assert exp.meta["route"] == kind.route, exp.meta["skipped"]
    assert exp.meta["engine"] == "resume" or exp.meta["skipped"]["resume"]


def test_ordshap(kind):
    ours, plain = (
        wx.OrdShap(m, baseline=0.0).attribute(series(2, T), block=2, lengths=[6, 4])
        for m in (kind.model, scored(kind.plain))
    )
    assert_allclose(ours.gamma, plain.gamma, atol=1e-5)


def test_contributions(kind):
    ours, plain = (
        wx.Contributions(m, baseline=0.0, scale="output").attribute(series(2, T), block=3, lengths=[6, 4])
        for m in (kind.model, scored(kind.plain))
    )
    assert_allclose(ours.signed, plain.signed, atol=1e-5)


def test_baselines(kind):
    methods = [wx.baselines.FO, lambda m: wx.baselines.Dynamask(m, steps=2), wx.baselines.IntegratedGradients]
    if kind.name == "A NumPy function around a module":
        with pytest.raises(ValueError, match="needs gradients"):
            methods[-1](kind.model).attribute(series(2, T))
        methods = methods[:1]
    for method in methods:
        plain = habit(lambda m, x: m.logits(x), kind.plain.head.out_features)
        ours = method(kind.model).attribute(series(2, T))
        if ours.meta["method"] == "IG" and ours.meta["output"] != "logits" and ours.predictions.shape[2] > 1:
            plain = habit(lambda m, x: m.logits(x).log_softmax(-1))  # a softmax keeps the logits only up to a shift
        if ours.meta["method"] == "Dynamask" and not ours.meta["per_step"]:
            plain = habit(lambda m, x: m.logits(x)[:, -1], kind.plain.head.out_features)
        assert_allclose(ours.values, method(scored(plain)).attribute(series(2, T)).values, atol=2e-4)


@pytest.mark.parametrize(
    ("output", "predict"),
    [
        ("multilabel", lambda raw: torch.cat([raw.sigmoid(), 1 - raw.sigmoid()], -1)),
        ("values", lambda raw: raw),
    ],
)
def test_multilabel_and_forecasts(output, predict):
    plain, x, generator = Plain(), series(2, T), Table(T, 2, 3)
    model = Predictor(habit(lambda m, x: m.logits(x)[:, -1].unflatten(1, (3, 2))), output=output)  # 3 steps of 2 values
    exp = wx.WinIT(model, window=3, generator=generator, samples=2).attribute(x)
    assert_allclose(exp.by_lag, oracle(plain, x, generator, lambda x: predict(plain(x)[:, -1])), atol=1e-5)
    order = wx.OrdShap(model, baseline=0.0, target=4).attribute(x, block=3)
    assert_allclose(order.predictions, predict(plain(torch.tensor(x))[:, -1])[:, 4].detach(), atol=1e-6)


def test_static_covariates():
    model = habit(lambda m, x, age: m.logits(x * age[:, None, None]).softmax(-1))
    x, age = series(3, T), np.array([0.5, 1.0, 2.0])
    explainers = [
        lambda m: wx.WinIT(m, generator="carry"),
        lambda m: wx.OrdShap(m, baseline=0.0, budget=200),
        wx.baselines.FO,
        wx.baselines.IntegratedGradients,
    ]
    for make in explainers:
        together = make(model).attribute(x, extras={"age": age})
        for s in range(3):
            alone = make(habit(lambda m, x, s=s: m.logits(x * float(age[s])).softmax(-1))).attribute(x[[s]])
            field = "value" if hasattr(alone, "value") else "values"
            assert_allclose(getattr(together, field)[s], getattr(alone, field)[0], atol=1e-5)


def test_what_cannot_be_read_is_said():
    x = series(3, T)
    for model, error in [
        (habit(lambda m, x: nn.functional.dropout(m.logits(x), 0.1)), "it is random"),
        (nn.Sequential(nn.Flatten(), nn.Linear(T * D, 1), nn.Sigmoid()), "context="),
    ]:
        with pytest.raises(ValueError, match=error):
            wx.WinIT(Predictor(model, output="values"), generator="carry").attribute(x)
    used = habit(keeps_state)
    used(torch.zeros(32, T, D))
    with pytest.raises(ValueError, match="'hidden' is state left from an earlier batch"):
        wx.WinIT(scored(used), generator="carry").attribute(x)
    with pytest.warns(UserWarning, match="squashed a second time"):
        wx.WinIT(scored(habit(lambda m, x: m.logits(x).sigmoid(), 1)), generator="carry").attribute(x)
    with pytest.warns(UserWarning, match="a guess.*output="):
        wx.WinIT(Plain(), generator="carry").attribute(x)


C = 4  # the fixed models' context


def fixed_models():
    rng, windows = np.random.default_rng(0), series(60, C).reshape(60, -1).astype(float)
    pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(windows, rng.integers(3, size=60))
    line = LinearRegression().fit(windows, rng.normal(size=60))
    mlp = nn.Sequential(nn.Linear(C * D, H), nn.Tanh(), nn.Linear(H, 2), nn.Softmax(-1))
    forecaster = Net(lambda m, x: m.head(m.conv(x.mT)[..., 0].tanh()), conv=nn.Conv1d(D, H, C))
    return {
        "An MLP on a flattened window": (Predictor(mlp, context=C), lambda w: mlp(w.flatten(1))),
        "A sliding-window forecaster": (Predictor(forecaster, context=C, output="values"), forecaster),
        "A scikit-learn classifier": (
            Predictor(pipeline, context=C),
            lambda w: torch.tensor(pipeline.predict_proba(w.flatten(1).numpy())),
        ),
        "A scikit-learn regressor": (
            Predictor(line, context=C),
            lambda w: torch.tensor(line.predict(w.flatten(1).numpy()))[:, None],
        ),
    }


@pytest.mark.parametrize("name", fixed_models())
def test_fixed_length(name):
    (model, on_window), x, generator = fixed_models()[name], series(3, 9), Table(9, 1, 9)

    def predict(x):
        return on_window(x[:, -C:]).float() if x.shape[1] >= C else torch.zeros(len(x), 1)

    expected = oracle(None, x, generator, predict)
    exp = wx.WinIT(model, window=5, generator=generator).attribute(x)
    assert_allclose(exp.by_lag, expected[..., :5], atol=1e-5)
    assert_allclose(exp.values[:, 0], expected[:, 0, :, C - 1 : 5].mean(-1), atol=1e-5)  # only complete windows count
    assert np.isnan(exp.predictions[:, : C - 1]).all() and exp.meta["route"] == "windowed"

    with pytest.warns(UserWarning, match="steps 0 to 1 reach none.*at=-1"):
        assert not wx.WinIT(model, window=2, generator=generator).attribute(x).values[:, :2].any()
    final = wx.WinIT(model, window=2, generator=generator).attribute(x, at=-1)
    assert_allclose(final.values, expected[:, np.arange(9), :, 8 - np.arange(9)].swapaxes(0, 1), atol=1e-5)

    plain = Predictor(lambda w: on_window(w.float()), output=exp.meta["output"], inputs="torch", per_step=False)
    ours, theirs = (wx.OrdShap(m, baseline=0.0).attribute(x[:, -C:]) for m in (model, plain))
    assert_allclose(ours.gamma, theirs.gamma, atol=1e-5)
    with pytest.warns(UserWarning, match="moves the earlier ones into view"):
        wx.OrdShap(model, baseline=0.0).attribute(x[:1], block=3)
    with pytest.warns(UserWarning, match="steps 0 to 2 have no prediction"):
        occluded = wx.baselines.FO(model).attribute(x).values
    assert not occluded[:, : C - 1].any() and occluded[:, C - 1 :].all()


def test_a_window_is_not_padded_unasked():
    winit = wx.WinIT(fixed_models()["An MLP on a flattened window"][0], generator="carry")
    with pytest.raises(ValueError, match="Series 1 has 3 steps, fewer than context=4"):
        winit.attribute(series(2, 9), lengths=[9, 3])
    with pytest.raises(ValueError, match="at=2 has no prediction"):
        winit.attribute(series(2, 9), at=2)


def fed(forward):
    return habit(lambda m, x, **extras: m.logits(forward(x, **extras)))


def with_state_for_four(m, x):
    zeros = torch.zeros(1, 4, H)
    return m.head(m.rnn(x, (zeros, zeros))[0])


class Coded(Plain):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 1)

    def forward(self, x):
        return self.logits(torch.cat([self.table(x[..., 0].long()), x[..., 1:]], -1))


def as_exported():
    any_size = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    network = Net(lambda m, x: m.head(m.layer(x).tanh().cumsum(1)), layer=nn.Linear(D, H))
    return torch.export.export(network, (torch.tensor(series(4, T)),), dynamic_shapes=(any_size,))


# Kinds whose scores are compared elsewhere. The manual's row: (route, the model, what `attribute` is given)
FURTHER_KINDS = {
    "Takes static or future inputs": (
        "resume-tuned",
        lambda: scored(fed(lambda x, age: x * age[:, None, None])),
        {"age": np.array([0.5, 1.0, 2.0])},
    ),
    "Takes a mask, time gaps or time stamps": (
        "resume-tuned",
        lambda: scored(fed(lambda x, mask: x * mask)),
        {"mask": wx.PerStep(series(3, T, seed=1) > 0, removed=0)},
    ),
    "Takes the lengths under another name": (
        "resume-tuned",
        lambda: scored(habit(lambda m, x, sizes: packed(m, x, sizes)), lengths_as="sizes"),
        None,
    ),
    "Looks a feature up in an embedding": ("resume-tuned", lambda: scored(Coded()), None),
    "DataParallel": ("resume-tuned", lambda: scored(nn.DataParallel(Plain())), None),
    "Takes a fixed number of series": ("causal", lambda: scored(habit(with_state_for_four), batch_size=4), None),
    "An exported program": ("causal", lambda: scored(as_exported()), None),
    "Trained on padded windows": ("windowed", lambda: scored(Plain(), context=T + 1, pad="front"), None),
}


@pytest.mark.parametrize("name", FURTHER_KINDS)
def test_the_routes_of_further_kinds(name):
    route, make, extras = FURTHER_KINDS[name]
    x = series(3, T)
    x[..., 0] = x[..., 0] > 0
    exp = wx.WinIT(make(), generator="carry", window=3).fit(x, categorical=[0]).attribute(x, extras=extras)
    assert exp.meta["route"] == route, exp.meta["skipped"]


def test_the_manual_lists_these_kinds_and_routes():
    (tutorial,) = (Path(__file__).parents[1] / "nbs/00_tutorials").glob("*_own_model.ipynb")
    cells = json.loads(tutorial.read_text(encoding="utf-8"))["cells"]
    text = "".join("".join(cell["source"]) for cell in cells).replace("`", "")
    listed = dict(re.findall(r"^\| ([^|]+) \|[^|]*\| ([a-z-]+) \|$", text, re.MULTILINE))
    expected = {name: route for name, (route, *_) in (KINDS | FURTHER_KINDS).items()}
    assert listed.items() >= (expected | dict.fromkeys(fixed_models(), "windowed")).items()


def everything_about(model):
    hooks = [(len(m._forward_hooks), len(m._forward_pre_hooks), len(m._backward_hooks)) for m in model.modules()]
    attributes = [{k: id(v) for k, v in vars(m).items()} for m in model.modules()]
    tensors = {k: (v.dtype, v.tolist()) for k, v in model.state_dict().items()}
    return hooks, attributes, tensors, [p.grad for p in model.parameters()], torch.get_rng_state().tolist()


@pytest.mark.filterwarnings("ignore:Reading axis")  # it fails on the call that would have shown which is time
@pytest.mark.parametrize("stop", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("method", ["WinIT", "OrdShap", "monitor", "FO", "DeepLift", "GradientShap", "Dynamask"])
def test_an_interruption_at_any_call_leaves_the_model_as_it_was(method, stop):
    clock = SimpleNamespace(calls=0, fails=np.inf)

    def forward(m, x):
        clock.calls += 1
        m.seen.append(len(x))
        m.last = output = m.head(m.relu(m.norm(m.rnn(x)[0].mT).mT))
        if clock.calls >= clock.fails:
            raise stop
        return output

    model = Net(forward, rnn=gru(), norm=nn.BatchNorm1d(H), relu=nn.ReLU(inplace=True))
    model.seen = []
    model.rnn.eval()
    run = {
        "WinIT": lambda m: wx.WinIT(m, generator="carry", window=3).attribute(series(2, T)),
        "OrdShap": lambda m: wx.OrdShap(m, baseline=0.0).attribute(series(2, T), block=2),
        "monitor": lambda m: wx.WinIT(m, generator="carry", engine="prefix").monitor().update(np.ones(D)),
        "Dynamask": lambda m: wx.baselines.Dynamask(m, steps=2).attribute(series(2, T)),
    }.get(method, lambda m: getattr(wx.baselines, method)(m).attribute(series(2, T)))
    before = everything_about(model)
    run(scored(model))
    for call in np.unique(np.linspace(1, clock.calls, 8).astype(int)):
        clock.calls, clock.fails = 0, call
        with pytest.raises((stop, ValueError)):
            run(scored(model))
        assert everything_about(model) == before and model.seen == []
    assert copy.deepcopy(model).training and not model.rnn.training


def test_tokens_into_an_embedding():
    model = Net(lambda m, x: m.head(m.rnn(m.table(x))[0][:, -1]), table=nn.Embedding(9, D), rnn=gru())
    tokens = np.array([[3, 1, 4, 8]])
    order = wx.OrdShap(scored(model), baseline=0).attribute(tokens)
    vectors = model.table.weight.detach().numpy()
    plain = wx.OrdShap(lambda x: distribution(model.head(model.rnn(x)[0][:, -1])), baseline=vectors[0]).attribute(
        vectors[tokens]
    )
    assert_allclose(order.gamma, plain.gamma, atol=1e-6)
