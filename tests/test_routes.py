"""Each fast route serves the models that it should, equals the literal algorithm, and turns look-alikes away."""

import shutil
import sys
import threading
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from as_a_device import as_a_device
from numpy.testing import assert_allclose
from torch import nn
from zoo import (
    MODELS,
    ROUTE_OF,
    D,
    H,
    Net,
    Table,
    cell_loop,
    distribution,
    fading_loop,
    gru,
    left_conv,
    logits,
    oracle,
    plain,
    position,
    series,
)

import winordx as wx
from winordx.calling.binding import bind
from winordx.core.inputs import as_inputs
from winordx.engines import cells, routes, sweep
from winordx.engines.engine import Rollouts

needs_a_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def explained(model, reference=None, **options):
    """WinIT's meta, once its scores are seen to be the literal algorithm's on `reference`."""
    x = series(2, 9)
    generator = Table(9, 2, 4)
    exp = wx.WinIT(logits(model), window=4, generator=generator, samples=2, **options).attribute(x)
    reference = reference or model
    if isinstance(reference, nn.Module):
        expected = oracle(reference, x, generator)
    else:
        expected = oracle(None, x, generator, lambda x: distribution(reference(x)[:, -1]))
    assert abs(expected).max() > 1e-3
    assert_allclose(exp.by_lag, expected, atol=1e-5, rtol=0)
    return exp.meta


def test_every_faster_route_gives_its_reason():
    meta = explained(MODELS["attention pooling"][1]())
    assert [*meta["skipped"], meta["route"]] == [route.route for route in routes.ROUTES]
    assert all(meta["skipped"].values())
    assert meta["skipped"]["resume-c"].startswith("it needs compile=True")
    assert "differs from plain calls" in meta["skipped"]["resume"]


@needs_a_compiler
@pytest.mark.parametrize("name", [name for name, (engine, _) in MODELS.items() if engine == "resume"])
def test_the_c_kernel_takes_every_plain_gru_and_lstm(name):
    meta = explained(MODELS[name][1](), compile=True)
    assert meta["route"] == ROUTE_OF[name].replace("resume-tuned", "resume-c"), meta["skipped"]


@needs_a_compiler
@pytest.mark.skipif(sys.platform != "linux", reason="only there is the kernel built unasked")
def test_by_default_a_large_job_is_compiled_and_gives_the_same_scores():
    model = wx.models.GRUClassifier(3, hidden=200).eval()
    x = series(72, 80, 3)
    auto, never = (wx.WinIT(model, generator="carry", compile=choice).attribute(x) for choice in ("auto", False))
    small = wx.WinIT(model, generator="carry").attribute(x[:2])
    assert [exp.meta["route"] for exp in (auto, never, small)] == ["resume-c", "resume-tuned", "resume-tuned"]
    assert_allclose(auto.by_lag, never.by_lag, atol=1e-6, rtol=0)
    assert_allclose(auto.by_lag[:2], small.by_lag, atol=1e-6, rtol=0)


def test_by_default_a_missing_compiler_is_no_cause_for_a_warning(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "no-such-compiler"))
    monkeypatch.setattr("winordx.winit.scoring._REPAYS_COMPILING", 0)
    assert explained(MODELS["gru"][1]())["route"] == "resume-tuned"
    with pytest.raises((TypeError, ValueError), match="compile"):
        wx.WinIT(MODELS["gru"][1](), compile="always")


@needs_a_compiler
@pytest.mark.parametrize(("rows_from", "reason"), [(0, "does not reproduce"), (22, "differs from plain calls")])
def test_a_faint_fault_of_a_float32_kernel_is_not_excused_by_the_float64_twin(rows_from, reason, monkeypatch):
    true_step = cells.CompiledCell.step

    def faulty_step(cell, x):
        output, state = true_step(cell, x)
        return output + 1e-3 * (len(x) >= rows_from), state

    monkeypatch.setattr(cells.CompiledCell, "step", faulty_step)
    meta = explained(MODELS["gru"][1](), compile=True)
    assert meta["route"] == "resume-tuned"
    assert reason in meta["skipped"]["resume-c"]


class Service:
    def __init__(self, network):
        self.network = network

    def risk(self, x):
        return self.network(x)


def closure_around(network):
    def risk(x):
        return network(x)

    return risk


WRAPPERS = {
    "lambda": lambda network: lambda x: network(x),
    "closure": closure_around,
    "method of an object": lambda network: Service(network).risk,
    "method of the module": lambda network: network.forward,
    "partial": lambda network: partial(Service.risk, Service(network)),
    "last step": lambda network: lambda x: network(x)[:, -1],
}


@pytest.mark.parametrize(
    ("name", "wrapper"),
    [*(("lstm, 4 classes", wrapper) for wrapper in WRAPPERS), ("masked transformer", "lambda"), ("convnet", "lambda")],
)
def test_a_wrapped_model_keeps_its_route(name, wrapper):
    network = MODELS[name][1]()
    assert explained(WRAPPERS[wrapper](network), network)["route"] == ROUTE_OF[name]


def test_a_wrapped_model_is_probed_in_double_precision():
    network = MODELS["gru"][1]().eval()
    meta = explained(lambda x: network(x) + 1e-5 * position(x))
    assert meta["route"] == "causal"
    assert "on a probe" in meta["skipped"]["resume-tuned"]


def test_a_closure_with_state_of_its_own_is_not_resumed():
    network = MODELS["gru"][1]().eval()
    level = torch.zeros(())

    def smoothed(x):
        nonlocal level
        level = torch.zeros_like(x[:, 0])
        levels = []
        for step in x.unbind(1):
            level = (level + step) / 2
            levels.append(level)
        return network(torch.stack(levels, 1))

    meta = explained(smoothed)
    assert meta["route"] == "causal"
    assert "differs from plain calls" in meta["skipped"]["resume"]


def two_cells(m, x):
    lower = None
    upper = None
    states = []
    for step in x.unbind(1):
        lower = m.cell(step, lower)
        upper = m.upper(lower, upper)
        states.append(upper[0])
    return m.head(torch.stack(states, 1))


LOOPS = {
    "two cells": ("resume-tuned", two_cells),
    "last step only": ("resume-tuned", lambda m, x: cell_loop(m, x)[:, -1]),
    "fading, last step only": ("resume-loop", lambda m, x: fading_loop(m, x)[:, -1]),
    "fed its own prediction": ("resume-loop", lambda m, x: cell_loop(m, x, lambda h, step: h + m.head(h))),
    "beside a running sum": ("causal", lambda m, x: cell_loop(m, x.cumsum(1))),
    "reads the next step": ("prefix", lambda m, x: cell_loop(m, x + x.roll(-1, 1))),
    "runs backwards": ("prefix", lambda m, x: cell_loop(m, x.flip(1))),
}


@pytest.mark.parametrize("name", LOOPS)
def test_own_loops_over_cells(name):
    route, run = LOOPS[name]
    meta = explained(Net(run, cell=nn.GRUCell(D, H), upper=nn.LSTMCell(H, H)))
    assert meta["route"] == route, meta["skipped"]
    if meta["engine"] != "resume":
        assert "differs from plain calls" in meta["skipped"]["resume-loop"]


class Transformer(nn.Module):
    def __init__(self, mask, batch_first=True, pool=lambda states: states, padding=lambda x: None, **options):
        super().__init__()
        self.mask = mask
        self.pool = pool
        self.padding = padding
        self.time = int(batch_first)
        self.project = nn.Linear(D, H)
        layer = nn.TransformerEncoderLayer(H, 2, 16, batch_first=batch_first, **options)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(H), enable_nested_tensor=False)
        nn.init.normal_(self.encoder.layers[1].self_attn.in_proj_weight, std=0.5)  # the layers begin as copies
        self.head = nn.Linear(H, 1)

    def forward(self, x):
        time = torch.arange(x.shape[1])
        states = (self.project(x) + position(x).sin()).movedim(1, self.time)
        states = self.encoder(states, self.mask(time[:, None] - time, x), self.padding(x))
        return self.head(self.pool(states.movedim(self.time, 1)))


def causal(back, x):
    return back < 0


def by_distance(back, x):
    return (-0.3 * back).to(x).masked_fill(back < 0, -torch.inf)


class Capped(nn.ReLU):
    def forward(self, x):
        return x.clamp(0, 0.5)


TRANSFORMERS = {
    "post-norm": lambda: Transformer(causal),
    "pre-norm, gelu, no bias": lambda: Transformer(causal, norm_first=True, activation="gelu", bias=False),
    "time first": lambda: Transformer(causal, batch_first=False),
    "tanh gelu, fused": lambda: Transformer(causal, activation=nn.GELU("tanh")),
    "tanh gelu, not fused": lambda: Transformer(causal, batch_first=False, activation=nn.GELU("tanh")),
    "a subclass of relu, fused": lambda: Transformer(causal, activation=Capped()),
    "silu": lambda: Transformer(causal, activation=nn.SiLU()),
    "sliding window": lambda: Transformer(lambda back, x: (back < 0) | (back > 2)),
    "bias by distance": lambda: Transformer(by_distance, batch_first=False),
    "steps hidden by their values": lambda: Transformer(
        causal, padding=lambda x: (x[..., 0] > 0) & (position(x).T > 0)
    ),
    "last step only": lambda: Transformer(causal, pool=lambda states: states[:, -1]),
    "mean over time": lambda: Transformer(causal, pool=lambda states: states.mean(1)),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_masked_transformer_keeps_its_keys_and_values(name):
    meta = explained(TRANSFORMERS[name]())
    assert meta["route"] == "cached-attention", meta["skipped"]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Transformer(lambda back, x: None), "without a mask"),
        (lambda: Transformer(lambda back, x: back < -1), "differs from plain calls"),
        (lambda: Transformer(causal, pool=lambda states: states - states.mean(1, keepdim=True)), "differs from plain"),
    ],
)
def test_a_transformer_that_sees_ahead_is_refused(make, reason):
    meta = explained(make())
    assert meta["route"] == "prefix"
    assert reason in meta["skipped"]["cached-attention"]


class WithMask(nn.Module):
    """`network` on values, a mask and a time gap."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x, mask, gap):
        return self.network(x * mask + (1 - mask) * gap[..., None])


@pytest.mark.parametrize("generator", [Table, "carry"])
@pytest.mark.parametrize(
    "name",
    ["gru", "rnn", "a loop whose state fades", "convnet", "masked transformer", "position code", "bidirectional"],
)
def test_extras_that_run_in_time_on_every_route(name, generator):
    network = MODELS[name][1]().eval()
    rng = np.random.default_rng(0)
    x = series(2, 5).repeat(2, 1)  # every value stands for two steps
    mask = (rng.random(x.shape) < 0.5).astype(np.float32)
    gap = rng.random(x.shape[:2]).astype(np.float32)
    lengths = [10, 7]
    extras = {"mask": wx.PerStep(mask, removed=0), "gap": wx.PerStep(gap)}
    winit = wx.WinIT(
        logits(WithMask(network)), window=3, generator=Table(10, 1, 3) if generator is Table else generator
    )
    exp = winit.fit(x, extras=extras).attribute(x, lengths=lengths, extras=extras)
    assert exp.meta["route"] == ROUTE_OF[name], exp.meta["skipped"]

    for s, length in enumerate(lengths):  # a removed cell has mask 0, so the network sees the gap there
        seen = (x * mask + (1 - mask) * gap[..., None])[s : s + 1, :length]
        gaps = Table(10, 1, 3)
        ahead = np.minimum(np.arange(10)[:, None] + np.arange(3), 9)
        gaps.table = torch.tensor(gap[s, ahead])[None, :, None, :, None].expand(-1, -1, -1, -1, D)
        assert_allclose(exp.by_lag[s, :length], oracle(network, seen, gaps)[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("name", "route"), [("gru", "causal"), ("convnet", "cropped-causal"), ("packed", "causal")])
def test_a_fixed_batch_size(name, route):
    network = MODELS[name][1]()
    sizes = set()
    network.register_forward_pre_hook(lambda module, given: sizes.add(len(given[0])))
    x = series(2, 10)
    generator = Table(10, 1, 3)
    exp = wx.WinIT(wx.Predictor(network, output="logits", batch_size=5), window=3, generator=generator).attribute(x)
    assert sizes == {5}
    assert exp.meta["route"] == route
    assert "fixed number of rows" in exp.meta["skipped"]["resume"]
    assert_allclose(exp.by_lag, oracle(network, x, generator), atol=1e-5, rtol=0)


@pytest.mark.parametrize("pad", ["front", "end"])
def test_a_padded_window(pad):
    network = nn.Sequential(nn.Flatten(), nn.Linear(5 * D, H), nn.Tanh(), nn.Linear(H, 1))

    def predict(x):
        missing = max(0, 5 - x.shape[1])
        filled = nn.functional.pad(x[:, -5:], (0, 0, missing, 0) if pad == "front" else (0, 0, 0, missing), value=-1)
        return distribution(network(filled))

    x = series(2, 9)
    generator = Table(9, 2, 4)
    predictor = wx.Predictor(network, output="logits", context=5, pad=pad, pad_value=-1)
    exp = wx.WinIT(predictor, window=4, generator=generator, samples=2).attribute(x)
    assert exp.meta["route"] == "windowed"
    assert_allclose(exp.by_lag, oracle(None, x, generator, predict), atol=1e-5, rtol=0)


@pytest.mark.parametrize("at", [None, -1])
@pytest.mark.parametrize("name", ["gru", "state from the first step", "convnet", "position code", "attention pooling"])
def test_steps_at_which_the_replacement_is_the_real_value_are_not_computed(name, at, monkeypatch):
    model = MODELS[name][1]()
    x = series(3, 3).repeat(6, 1)
    winit = wx.WinIT(logits(model), window=4, generator="carry").fit(x)
    steps_run = []
    true_run = routes.Verified.run

    def counting_run(engine, rollouts, *args):
        steps_run.append(rollouts.steps.sum() * rollouts.variants)
        return true_run(engine, rollouts, *args)

    monkeypatch.setattr(routes.Verified, "run", counting_run)
    skipping = winit.attribute(x, at=at)
    with_skipping = sum(steps_run)
    monkeypatch.setattr(sweep, "is_worth_skipping", lambda *args: False)
    in_full = winit.attribute(x, at=at)
    assert with_skipping < 0.8 * (sum(steps_run) - with_skipping)
    assert skipping.meta["route"] == ROUTE_OF[name]
    assert_allclose(skipping.values, in_full.values, atol=1e-6)
    assert_allclose(skipping.signed, in_full.signed, atol=1e-6)


@pytest.mark.parametrize("name", ["gru", "a loop whose state fades", "convnet", "masked transformer"])
def test_another_thread_gets_the_models_true_answers(name):
    model = MODELS[name][1]().eval()
    x = torch.tensor(series(5, 7, seed=1))
    explaining = threading.get_ident()
    answers = []

    def serve():
        with torch.no_grad():
            answers.append(model(x))

    def interrupt(module, given):  # in the middle of each of WinIT's calls
        if threading.get_ident() == explaining:
            server = threading.Thread(target=serve)
            server.start()
            server.join()
            calls.append(1)

    serve()
    calls = []
    model.register_forward_pre_hook(interrupt)
    exp = wx.WinIT(logits(model), window=2, generator="carry").attribute(series(2, 6))
    assert exp.meta["route"] == ROUTE_OF[name]
    assert len(answers) == 1 + len(calls) > 10
    assert all(torch.allclose(answer, answers[0], atol=1e-6) for answer in answers)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
@pytest.mark.parametrize(("name", "compile"), [("gru", False), ("gru", True), ("position code, late only", False)])
def test_the_route_and_the_scores_are_the_same_in_any_units(name, compile, unit):
    network = MODELS[name][1]().eval()
    x = series()
    units = torch.tensor([unit, 1, 1])

    def winit(model):
        return wx.WinIT(
            wx.Predictor(model, output="values", inputs="torch"), window=3, generator="carry", compile=compile
        )

    expected = winit(network).attribute(x)
    network.rnn.weight_ih_l0.data /= units if name == "gru" else 1
    rescaled = winit(lambda x: unit * network(x if name == "gru" else x / units)).attribute(x * units.numpy())
    assert rescaled.meta["route"] == expected.meta["route"], rescaled.meta["skipped"]
    assert_allclose(rescaled.by_lag / unit, expected.by_lag, atol=1e-5)


def test_a_leak_in_a_small_output_is_not_hidden_by_a_large_one():
    def run(m, x):
        return torch.cat([1e9 * plain(m, x), 1e-9 * plain(m, x.cumsum(1))], -1)

    winit = wx.WinIT(wx.Predictor(Net(run, rnn=gru()), output="values"), window=3, generator="carry", target=1)
    assert winit.attribute(series()).meta["route"] == "causal"


def test_the_probe_keeps_whole_numbers_among_the_real_ones():
    seen = set()

    def run(m, x):
        seen.update(x[..., 0].unique().tolist())
        return plain(m, x)

    x = series()
    x[..., 0] = np.random.default_rng(0).choice([1, 3, 7], x.shape[:2])
    wx.WinIT(logits(Net(run, rnn=gru())), generator="carry").attribute(x)
    assert seen == {1, 3, 7}


def test_an_alarm_on_counts_that_only_a_carried_value_sets_off():
    model = Net(lambda m, x: plain(m, x) + 3 * ((x[..., :1] > 5).cumsum(1) >= 3), rnn=gru())
    x = series(40, 12).round()
    x[17, 4, 0] = 6
    assert "on a probe" in wx.WinIT(logits(model), generator="carry").attribute(x).meta["skipped"]["resume"]


ON_EVERY_ROUTE = [
    "gru",
    "lstm, 4 classes",
    "a loop whose state fades",
    "convnet",
    "masked transformer",
    "position code",
]


@pytest.mark.parametrize("name", [*ON_EVERY_ROUTE, "attention pooling"])
def test_on_a_device_nothing_is_float64_and_no_piece_waits(name, monkeypatch):
    winit = wx.WinIT(logits(MODELS[name][1]()), window=3, generator=Table(5, 2, 3), samples=2, distance="js")
    x = series(2, 5)
    expected = winit.attribute(x)
    waits = []
    for rows in (10_000, 18):
        with as_a_device(monkeypatch, rows) as device:
            exp = winit.attribute(x)
        waits.append(+device.waits)
        assert exp.meta["route"] == ROUTE_OF[name]
        assert_allclose(exp.by_lag, expected.by_lag, atol=1e-6)
    assert waits[0] == waits[1]


def test_the_watch_on_a_device_sees_waits_and_float64(monkeypatch):
    x = torch.ones(3)
    with as_a_device(monkeypatch) as device:
        assert (x[x > 0].tolist(), x.unique().item(), len(x.nonzero())) == ([1, 1, 1], 1, 3)
        with pytest.raises(AssertionError, match="float64"):
            x.double()
    assert device.waits.total() == 5


def test_the_float64_twin_gives_the_models_outputs_and_a_wrapped_model_stays_as_it_was():
    network = MODELS["gru"][1]()
    inputs = as_inputs(series())
    with bind(logits(lambda x: network(x)), inputs) as model:
        twin = routes.double_twin(model, model.batch(inputs))
        in_double = twin(model.batch(inputs))
        assert in_double.dtype == torch.float64
        assert_allclose(in_double, model(model.batch(inputs)), atol=1e-6)
    assert all(weight.dtype == torch.float32 for weight in network.parameters())


@pytest.mark.parametrize("name", ["gru", "convnet"])
def test_pieces_are_halved_when_the_memory_runs_out(name, monkeypatch):
    winit = wx.WinIT(logits(MODELS[name][1]()), window=4, generator=Table(10, 4, 4), samples=4)
    x = series(8, 10)
    expected = winit.attribute(x)
    with as_a_device(monkeypatch, rows=1024, largest=6000) as device:
        exp = winit.attribute(x)
    assert device.times_out_of_memory > 0
    assert exp.meta["route"] == ROUTE_OF[name]
    assert_allclose(exp.by_lag, expected.by_lag, atol=1e-6)


def test_a_job_that_cannot_fit_ends_with_the_devices_error(monkeypatch):
    def out_of_memory(*args):
        raise torch.cuda.OutOfMemoryError("full")

    monkeypatch.setattr(routes.Verified, "run", out_of_memory)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        wx.WinIT(MODELS["gru"][1](), generator="carry").attribute(series(1, 4))


class Bar:
    """Notes how far the model had got, each time that it is moved."""

    total = 1000

    def __init__(self, model):
        self.steps = 0
        self.shown = 0
        self.history = []
        model.register_forward_pre_hook(self.count)

    def count(self, module, given):
        self.steps += given[0].shape[1] * (len(given[0]) + 32)  # a call costs about as much as 32 rows

    def update(self, amount):
        self.shown += amount
        self.history.append((self.steps, self.shown))


def test_the_bar_of_a_job_on_prefix_moves_from_the_first_calls_and_in_step_with_the_work(monkeypatch):
    monkeypatch.setattr(sweep, "ON_CPU", sweep.Capacity(2**22, rows=100, series=64, may_wait=True))
    network = Net(lambda m, x: m.head(m.project(x).mean(1)), project=nn.Linear(D, H))
    inputs = as_inputs(series(1, 200))
    with bind(logits(network), inputs) as model:
        bar = Bar(network)
        job = sweep.Sweep(np.eye(D, dtype=bool), window=10)
        job.run(model, inputs, lambda batch: list(batch.forecast_pieces(Table(200, 1, 10), None)), bar)
    steps, shown = np.array(bar.history).T
    assert shown[-1] == bar.total
    assert steps[np.flatnonzero(shown)[0]] < 0.01 * steps[-1]
    assert abs(shown / bar.total - steps / steps[-1]).max() < 0.1


def test_a_long_job_on_prefix_says_once_what_kept_it_there(monkeypatch):
    monkeypatch.setattr(sweep, "_LONG_JOB", 5000)
    model = logits(MODELS["bidirectional"][1]())
    with warnings.catch_warnings(action="error"):
        wx.WinIT(model, generator="carry").attribute(series(1, 4))
        wx.WinIT(model, generator="carry", engine="prefix").attribute(series())
    with pytest.warns(UserWarning, match="every prefix.*'resume': a recurrent layer is bidirectional.*'causal': it"):
        wx.WinIT(model, generator="carry").attribute(series())
    with warnings.catch_warnings(action="error"):
        wx.WinIT(model, generator="carry").attribute(series(seed=1))


def test_a_model_that_cannot_be_stepped_falls_to_a_plain_route():
    def run(m, x):
        return m.head(left_conv(m, x)) if x.shape[1] > 1 or len(x) < 20 else x[:, 5]

    inputs = as_inputs(series(30, 12))
    with bind(logits(Net(run, conv=nn.Conv1d(D, H, 3))), inputs) as model:
        batch = model.batch(inputs)

        def work(engine):
            engine.prepare(batch, inputs.data.lengths)
            engine.run(Rollouts(np.array([0]), np.array([3]), np.array([2]), batch.x[:1, None, 3:5]))

        search = routes.Search(model, inputs)
        meta = search.report(search.run(work))
    assert "the model fails: IndexError" in meta["skipped"]["streamed-conv"]


def test_a_windows_path_to_the_compiler_keeps_its_folders(monkeypatch):
    commands = []

    def failing(command, **options):
        commands.append(command)
        raise OSError("no compiler")

    monkeypatch.setattr(cells, "os", SimpleNamespace(sep="\\"))
    monkeypatch.setattr(cells.subprocess, "run", failing)
    assert cells._compiled.__wrapped__(r'"C:\Program Files\cache.exe" C:\mingw\gcc.exe') == "no compiler"
    assert commands[0][:2] == ["C:/Program Files/cache.exe", "C:/mingw/gcc.exe"]
