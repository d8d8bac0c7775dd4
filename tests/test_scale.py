"""Workers, clusters and folders of shards give what one process gives."""

import os
import re
import signal
import subprocess
import sys
import threading
import time

import joblib
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from zoo import MODELS, D, logits, series

import winordx as wx

LENGTHS = [14, 3, 9, 14, 1, 8, 5, 12, 2, 14, 6]


def same(found, expected):
    for ours, theirs in [(found, expected), (found.data, expected.data)]:
        for name, array in vars(theirs).items():
            if isinstance(array, np.ndarray) and array.dtype.kind == "f":
                assert_allclose(getattr(ours, name), array, atol=1e-5)
            elif isinstance(array, np.ndarray):
                assert_array_equal(getattr(ours, name), array)
    assert found.meta.get("estimator") == expected.meta.get("estimator")


def scaled(x, scale):
    return (x.cumsum(1)[..., 0] * scale[:, None]).sigmoid()


CALLS = {
    "WinIT": lambda m: (wx.WinIT(m, generator="marginal", samples=2), {}),
    "WinIT at": lambda m: (wx.WinIT(m, generator="carry"), {"at": -1}),
    "extras": lambda m: (wx.WinIT(scaled, generator="carry"), {"extras": {"scale": np.arange(11.0)}}),
    "TorchScript": lambda m: (wx.WinIT(logits(torch.jit.script(torch.nn.Linear(D, 2))), generator="carry"), {}),
    "OrdShap, three estimators": lambda m: (wx.OrdShap(m, budget=300), {}),
    "OrdShap with times": lambda m: (wx.OrdShap(m, budget=400), {"times": np.arange(154).reshape(11, 14) // 4}),
    "GradientShap": lambda m: (wx.baselines.GradientShap(m, samples=5), {}),
    "AFO": lambda m: (wx.baselines.AFO(m), {}),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize("name", CALLS)
def test_results_depend_on_neither_workers_nor_shards(name, tmp_path):
    (explainer, options), x = CALLS[name](MODELS["gru"][1]()), series(11)
    np.save(tmp_path / "x.npy", x)
    options |= {"lengths": LENGTHS}
    expected = explainer.fit(x).attribute(x, **options)
    same(explainer.attribute(x, n_jobs=2, **options), expected)
    with joblib.parallel_config("threading"):
        same(explainer.attribute(np.load(tmp_path / "x.npy", "r"), n_jobs=3, out=tmp_path / "out", **options), expected)
    wx.load(tmp_path / "out").save(tmp_path / "one.wx")
    same(wx.load(tmp_path / "one.wx"), expected)


def test_a_guess_is_made_once_for_all_shards(tmp_path):
    x = np.abs(series(16)) / 9
    x[0] *= 20  # only this series shows that the outputs are not probabilities
    winit = wx.WinIT(wx.Predictor(lambda x: x[..., 0], inputs="numpy"), generator="carry")
    with pytest.warns(UserWarning, match="as 'logits', which is a guess") as caught:
        same(winit.attribute(x, out=tmp_path), winit.attribute(x))
    assert len(caught) == 2


class Counting(wx.models.CarryGenerator):
    """Interrupts the run once it has seen `allowed` series."""

    def __init__(self, allowed):
        super().__init__()
        self.allowed = allowed

    def forecast(self, x, *args):
        self.allowed -= len(x)
        if self.allowed < 0:
            raise KeyboardInterrupt
        return super().forecast(x, *args)


def test_an_interrupted_run_goes_on(tmp_path):
    x = series(80)
    generator = Counting(allowed=55)
    winit = wx.WinIT(MODELS["gru"][1](), generator=generator)
    with pytest.raises(KeyboardInterrupt):
        winit.attribute(x, out=tmp_path)
    (tmp_path / "shard-000001.wx").write_bytes((tmp_path / "shard-000001.wx").read_bytes()[:-9])
    generator.allowed = 1000
    exp = winit.attribute(x, out=tmp_path)
    assert 40 <= 1000 - generator.allowed <= 44  # three missing shards, a damaged one, and the checks
    same(exp, winit.attribute(x))


def test_shards_from_another_run_are_refused(tmp_path):
    model, x = MODELS["gru"][1](), series(9)
    wx.WinIT(model, generator="marginal").fit(x).attribute(x, out=tmp_path / "a")
    before, other = {path: path.read_bytes() for path in (tmp_path / "a").iterdir()}, x.copy()
    other[4, 7, 1] += 1e-3
    for explainer, given, cause in [
        (wx.WinIT(model, generator="marginal", distance="kl").fit(x), x, "distance"),
        (wx.WinIT(model, generator="marginal").fit(other), x, "what was fitted"),
        (wx.WinIT(model, generator="marginal").fit(x), other, "the data"),
        (wx.WinIT(wx.models.GRUClassifier(D, hidden=8, seed=1), generator="marginal").fit(x), x, "the model's weights"),
        (wx.OrdShap(model, baseline=0.0, budget=300), x, "method"),
    ]:
        with pytest.raises(ValueError, match=f"differs in {cause}"):
            explainer.attribute(given, out=tmp_path / "a")
    assert before == {path: path.read_bytes() for path in (tmp_path / "a").iterdir()}

    wx.WinIT(lambda x: x[..., 0].sigmoid(), generator="carry").attribute(x, out=tmp_path / "b")
    with pytest.raises(ValueError, match="what the model returns"):
        wx.WinIT(lambda x: x[..., 1].sigmoid(), generator="carry").attribute(x, out=tmp_path / "b")


@pytest.mark.parametrize(
    "make", [lambda m: wx.WinIT(m, generator="carry"), lambda m: wx.OrdShap(m, baseline=0.0), wx.baselines.FO]
)
def test_a_result_that_cannot_fit_is_refused_before_any_work(make):
    huge = np.broadcast_to(np.float32(0), (1_000_000, 1000, 1000))
    with pytest.raises(ValueError, match=r"would take [\d,.]+ GB.*out="):
        make(lambda x: 1 / 0).attribute(huge)


@pytest.mark.long
def test_a_dask_cluster_that_loses_a_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    model, x, out = MODELS["gru"][1](), series(64), tmp_path / "out"

    def slow(x):
        time.sleep(0.02)
        return model(x).sigmoid()

    winit, killed = wx.WinIT(slow, generator="carry"), []
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with distributed.LocalCluster(n_workers=2, **options) as cluster, distributed.Client(cluster) as client:
        workers = list(client.run(os.getpid).values())

        def kill():
            for _ in range(6000):
                if finished := len(list(out.glob("shard-*"))):
                    os.kill(workers[0], signal.SIGKILL)
                    return killed.append(finished)
                time.sleep(0.01)

        (killer := threading.Thread(target=kill)).start()
        with joblib.parallel_config("dask"):
            exp = winit.attribute(x, n_jobs=-1, out=out)
        killer.join()
    assert killed[0] < 8
    same(exp, winit.attribute(x))


CAPPED_RUNS = """
import resource
import numpy as np, psutil, winordx as wx

wx.Contributions, wx.OrdShap, wx.WinIT, wx.baselines.FO, wx.explain  # so that all imports are done
cap = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
total = wx.Predictor(lambda x: x.sum((1, 2)), output="values", inputs="numpy")
forecaster = wx.Predictor(lambda x: x[:, -1, :1] * np.ones(5000), output="values", inputs="numpy")

def refusal(explain, shape, **options):
    try:
        explain(np.broadcast_to(np.float32(1), shape), **options)
    except (ValueError, MemoryError) as error:
        print(type(error).__name__, error)
    else:
        print("accepted")

games = [wx.Contributions(total, baseline=0.0), wx.OrdShap(total, baseline=0.0)]
others = [wx.WinIT(total, generator="carry"), wx.baselines.FO(total)]
others.append(wx.Contributions(total, baseline=0.0, budget=1000))
for explain in [
    *(explainer.attribute for explainer in games + others),
    lambda x: wx.explain(total, x, background=x[:1]),
]:
    for shape in [(1, 1_000_001, 1), (1, 10**9, 1), (1, 2, 100_001), (1, 100_000, 10_000), (10**6, 1000, 100)]:
        refusal(explain, shape)
refusal(games[0].attribute, (1, 10_001, 1), block=1)
refusal(games[1].attribute, (1, 10_001, 1), block=1)
refusal(wx.OrdShap(total, baseline=0.0, method="ls").attribute, (1, 9000, 1))
refusal(wx.Contributions(total, baseline=0.0, method="exact").attribute, (1, 40, 1))
refusal(wx.Contributions(forecaster, baseline=0.0).attribute_outputs, (1, 2000, 10))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_every_method_refuses_each_size_limit_under_a_cap_on_memory_and_time():
    run = subprocess.run([sys.executable, "-c", CAPPED_RUNS], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    lines = run.stdout.splitlines()
    assert len(lines) == 35
    for line in lines:
        assert re.match("ValueError .*(more than the limit|GB of memory is free|far too many)", line), run.stdout
