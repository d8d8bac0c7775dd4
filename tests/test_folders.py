"""A folder from `out=` belongs to one model and one writer, and a job that cannot fit is refused."""

import shutil
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

import winordx as wx
from winordx.core.checks import free_memory
from winordx.core.storage import read, write

X = np.random.default_rng(9).normal(size=(400, 6, 2))
FLAT = X.reshape(400, -1)
RARE = np.zeros((32, 6, 2))
RARE[13, 2, 0] = 5  # the only cell on which the two thresholds below disagree
RARE[:, 4, 0] = 9 + np.arange(32) % 4  # so that it is not in the strongest series of its shard


def explain(model, x, out=None, **options):
    predictor = wx.Predictor(model, **(options or {"output": "values", "inputs": "numpy"}))
    return wx.WinIT(predictor, generator="carry").attribute(x, at=-1, out=out)


def tree(feature):
    return DecisionTreeClassifier(random_state=0).fit(FLAT, X[:, -1, feature] > 1.5)


def logistic(shift):
    model = LogisticRegression().fit(FLAT, X[:, -1, 0] > 0)
    model.coef_ += shift
    return model


class Holder:
    """A model whose weights are too deep down to be found by looking for modules."""

    def __init__(self, shift):
        self.parts = {"head": [[torch.nn.Linear(2, 1).double().requires_grad_(False)]]}
        self.parts["head"][0][0].weight[:] = 1 + shift
        self.parts["head"][0][0].bias[:] = 0

    def __call__(self, x):
        return self.parts["head"][0][0](torch.as_tensor(x)).numpy()


def frozen(shift):
    layer = Holder(shift).parts["head"][0][0].eval()
    return torch.jit.freeze(torch.jit.script(layer))


def weighted(weights, x):
    return x @ weights


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        (partial(tree, 0), partial(tree, 1), {"context": 6}),
        (partial(logistic, 0), partial(logistic, 1e-7), {"context": 6}),
        (partial(Holder, 0), partial(Holder, 1e-7), {}),
        (partial(frozen, 0), partial(frozen, 1e-7), {"output": "values"}),
        (lambda: partial(weighted, np.ones(2)), lambda: partial(weighted, np.ones(2) + 1e-9), {}),
    ],
    ids=["tree", "logistic", "nested module", "frozen TorchScript", "partial"],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
def test_other_weights_are_refused_and_equal_ones_are_not(first, second, options, tmp_path):
    expected = explain(first(), X[:16], tmp_path, **options)
    with pytest.raises(ValueError, match="differs in the model's weights"):
        explain(second(), X[:16], tmp_path, **options)
    (tmp_path / "shard-000003.wx").unlink()
    assert_allclose(explain(first(), X[:16], tmp_path, **options).values, expected.values)


GAINS = np.ones(2)


def amplified(x):
    return x @ GAINS


def test_a_function_is_known_by_its_globals_which_a_hash_of_its_pickle_misses(tmp_path, monkeypatch):
    explain(amplified, X[:8], tmp_path)
    before = joblib.hash(amplified)
    monkeypatch.setitem(globals(), "GAINS", GAINS + 1e-9)
    assert joblib.hash(amplified) == before
    with pytest.raises(ValueError, match="differs in the model's weights"):
        explain(amplified, X[:8], tmp_path)


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_another_threshold_is_refused_in_any_units(unit, tmp_path):
    """The last predictions are the same, and only one series' scores differ."""

    def above(threshold):
        return lambda x: unit * (x[:, 4:, 0].sum(1) + (x[:, 2, 0] > threshold) * (x[:, 4, 0] == 0))

    options = {"output": "values", "inputs": "numpy", "context": 6}
    explain(above(4), RARE, tmp_path, **options)
    with pytest.raises(ValueError, match="what the model or the generator returns"):
        explain(above(6), RARE, tmp_path, **options)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_a_model_that_cannot_be_looked_into_is_known_by_its_answers(unit, tmp_path):
    service = threading.local()  # stands for a connection: it has no state to copy

    def remote(x):
        return unit * service.gain * x[..., 0]

    service.gain = 1
    explain(remote, X[:16], tmp_path / "out")
    service.gain = 1.01
    with pytest.raises(ValueError, match="what the model returns"):
        explain(remote, X[:16], tmp_path / "out")


def test_a_folder_without_a_record_of_its_model_refuses_another(tmp_path):
    explain(tree(0), X[:80], tmp_path, context=6)
    kind, index = read(tmp_path / "shards.wx")
    del index["model"]  # as in format 1
    write(tmp_path / "shards.wx", kind, index)
    with pytest.raises(ValueError, match="what the model or the generator returns"):
        explain(tree(1), X[:80], tmp_path, context=6)


def test_a_counter_costs_nothing_and_a_harmless_edit_is_checked_once(tmp_path):
    rows = []

    def rows_to_finish(note):
        def model(x):
            rows.append(len(x))
            assert note
            return x[..., 0]

        rows.clear()
        assert_allclose(explain(model, X[:320], tmp_path).predictions[:, -1, 0], X[:320, -1, 0])
        return sum(rows)

    from_scratch = rows_to_finish("first")
    assert rows_to_finish("first") < from_scratch / 3
    assert rows_to_finish("edited") >= from_scratch
    assert rows_to_finish("edited") < from_scratch / 3


def test_a_cache_that_has_filled_is_not_taken_for_other_weights(tmp_path):
    cache = {}

    def model(x):
        return np.stack([cache.setdefault(series.tobytes(), series[:, 0].copy()) for series in x])

    expected = explain(model, X[:16], tmp_path)
    assert_allclose(explain(model, X[:16], tmp_path).values, expected.values)


def test_another_generator_of_the_user_is_refused(tmp_path):
    class Capped(wx.models.CarryGenerator):
        def __init__(self, cap):
            super().__init__()
            self.cap = cap

        def forecast(self, x, *args):
            return super().forecast(x, *args).clamp(max=self.cap)

    x = np.zeros((32, 4, 2))
    x[:, 3, 1] = 10 + np.arange(32) % 4
    x[13, 1, 0] = 3  # the only value above a cap that is ever carried forward
    model = wx.Predictor(lambda x: x.sum(2), output="values")
    wx.WinIT(model, generator=Capped(4)).attribute(x, out=tmp_path)
    with pytest.raises(ValueError, match="what the model or the generator returns"):
        wx.WinIT(model, generator=Capped(2)).attribute(x, out=tmp_path)


def test_a_second_writer_is_refused_while_the_first_is_at_work(tmp_path):
    refusals = []

    def second_run():
        with pytest.raises(ValueError, match="Another run is writing") as refusal:
            explain(lambda x: x[..., 1], X[:8], tmp_path)
        refusals.append(refusal)

    def model(x):
        if (tmp_path / "shard-000000.wx").exists() and not refusals:
            second_run()
        return x[..., 0]

    assert_allclose(explain(model, X[:8], tmp_path).predictions[:, -1, 0], X[:8, -1, 0])
    assert len(refusals) == 1


KILLED_RUN = """
import os, sys
import numpy as np, winordx as wx
from winordx.core import storage

def save_until_killed(arrays, partial, header, save=storage.save_file):
    save(arrays, partial, header)
    if (partial.parent.parent / "shard-000002.wx").exists():
        os._exit(9)

storage.save_file = save_until_killed
model = wx.models.GRUClassifier(2, hidden=4)
wx.WinIT(model, generator="carry").attribute(np.load(sys.argv[1]), out=sys.argv[2])
"""


def test_a_killed_run_is_finished_and_leaves_nothing_behind(tmp_path):
    np.save(tmp_path / "x.npy", X[:16])
    out = tmp_path / "out"
    assert subprocess.run([sys.executable, "-c", KILLED_RUN, tmp_path / "x.npy", out]).returncode == 9
    assert len(list(out.glob(".*.partial"))) == 1
    before = {path: path.stat().st_mtime_ns for path in out.glob("*.wx")}

    winit = wx.WinIT(wx.models.GRUClassifier(2, hidden=4), generator="carry")
    assert_allclose(winit.attribute(X[:16], out=out).values, winit.attribute(X[:16]).values, atol=1e-6)
    assert all(path.suffix == ".wx" or path.name == ".lock" for path in out.iterdir())
    assert before == {path: path.stat().st_mtime_ns for path in before}  # so the fingerprint was the same too


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({"sys/fs/cgroup/memory/memory.limit_in_bytes": "2000"}, 2000),
        ({"sys/fs/cgroup/memory.max": "2000", "sys/fs/cgroup/memory.current": "1900"}, 100),
        (
            {
                "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/slurm/job_1/step_0",
                "sys/fs/cgroup/memory/slurm/job_1/step_0/memory.limit_in_bytes": "9223372036854771712",
                "sys/fs/cgroup/memory/slurm/job_1/memory.limit_in_bytes": "2000",
                "sys/fs/cgroup/memory/slurm/job_1/memory.usage_in_bytes": "1500",
                "sys/fs/cgroup/memory/slurm/job_1/memory.stat": "rss 1200\ntotal_inactive_file 300",
            },
            800,
        ),
    ],
)
def test_free_memory_is_what_the_control_group_has_left(files, free, tmp_path):
    for name, text in files.items():
        Path(tmp_path, name).parent.mkdir(parents=True, exist_ok=True)
        Path(tmp_path, name).write_text(text)
    assert free_memory(tmp_path) == free


CAPPED_RUN = """
import resource, sys
import numpy as np, psutil, winordx as wx

cap = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
many_classes = wx.models.GRUClassifier(1, hidden=8, n_classes=1000)
for model, shape, out in [
    (many_classes, (3000, 200, 1), None),
    (lambda x: 1 / 0, (3000, 1000, 100), None),
    (lambda x: 1 / 0, (1, 1_000_001, 1), None),
    (lambda x: 1 / 0, (1, 2, 100_001), None),
    (lambda x: 1 / 0, (2, 100_000, 10_000), sys.argv[1]),
]:
    try:
        wx.WinIT(model, generator="carry").attribute(np.broadcast_to(np.float32(0), shape), out=out)
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_each_refusal_comes_under_a_cap_on_memory_and_time(tmp_path):
    run = subprocess.run([sys.executable, "-c", CAPPED_RUN, tmp_path], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    outputs, scores, steps, features, one_series = run.stdout.splitlines()
    assert "3,000 series would take 2.4" in outputs
    assert all("Pass out=" in message for message in (outputs, scores))
    assert "1,000,001 steps in one series are more than the limit of 1,000,000. Cut it" in steps
    assert "100,001 features are more than the limit" in features
    assert "The result for one series would take" in one_series


def test_a_result_too_large_for_the_disk_is_refused(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr("shutil.disk_usage", lambda path: usage)
    with pytest.raises(ValueError, match="Use another disk"):
        explain(lambda x: x[..., 0], X[:16], tmp_path)
    assert not list(tmp_path.glob("shard-*"))
