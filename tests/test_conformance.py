"""What every explainer does alike."""

import copy
import inspect

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import winordx as wx
from winordx.explainer.base import Explainer

STEPS = 6
NAMES = ("pulse", "pressure")
LENGTHS = np.array([6, 4, 5, 6])

# Settings that keep a method quick. Those of OrdShap and Contributions also make it sample, so that the seed matters.
SETTINGS = {
    "WinIT": {"window": 3, "generator": "marginal", "samples": 2},
    "OrdShap": {"budget": 200},
    "Contributions": {"budget": 120},
    "Dynamask": {"steps": 3, "areas": [0.3]},
    "FIT": {"epochs": 1},
    "TIMING": {"steps": 20, "stretches": 1},
}
CLASSES = {
    name: thing
    for module in (wx, wx.baselines)
    for name in module.__all__
    if inspect.isclass(thing := getattr(module, name)) and hasattr(thing, "attribute")
}


class Risk(nn.Module):
    """A network with a static input, left in training mode, where its dropout and batch norm would show."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = nn.GRU(2, 8, batch_first=True)
        self.head = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1))

    def forward(self, x, dose):
        states = self.rnn(x * dose[:, None, None])[0]
        return 4 * self.head(states.flatten(0, 1)).unflatten(0, states.shape[:2])


def data(series, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(series, STEPS, 2)).astype("float32")
    return x, {"dose": rng.uniform(0.5, 2, series)}


X, EXTRAS = data(4, seed=1)


def fitted(name, model=None, **settings):
    train, extras = data(24, seed=0)
    predictor = wx.Predictor(model or Risk(), output="logits")
    explainer = CLASSES[name](predictor, **SETTINGS.get(name, {}), **settings)
    return explainer.fit([pd.DataFrame(series, columns=NAMES) for series in train], extras=extras)


def explain(explainer, **options):
    return explainer.attribute(X, lengths=LENGTHS, extras=EXTRAS, progress=False, **options)


def scores(result):
    return result.value if isinstance(result, wx.OrderExplanation) else result.values


@pytest.fixture(scope="module", params=CLASSES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def explainer(name):
    return fitted(name)


@pytest.fixture(scope="module")
def result(explainer):
    return explain(explainer)


def test_all_are_found_and_share_one_root():
    assert CLASSES.keys() >= {"WinIT", "OrdShap", "Contributions", "IntegratedGradients", "FO", "Dynamask", "TIMING"}
    assert all(issubclass(thing, Explainer) for thing in CLASSES.values())


def test_fit_and_repr(name, explainer, result):
    assert explainer.is_fitted and not CLASSES[name](Risk()).is_fitted
    assert explainer.feature_names_ == result.feature_names == NAMES
    assert repr(explainer).startswith(f"{name}(Risk")
    assert scores(result).any()
    with pytest.raises(ValueError, match="x has 3 features, but fit saw 2"):
        explainer.attribute(np.zeros((4, STEPS, 3)), extras=EXTRAS)


def test_a_series_is_explained_alone_whatever_its_padding_and_neighbours(explainer, result):
    for series in (1, 3):
        length = LENGTHS[series]
        alone = explainer.attribute(X[[series], :length], extras={"dose": EXTRAS["dose"][[series]]}, progress=False)
        assert_allclose(scores(alone)[0], scores(result)[series, :length], atol=1e-5)
        assert not scores(result)[series, length:].any()


def test_extras_reach_the_model_and_are_checked_by_name(explainer, result):
    model = Risk().eval()
    expected = model(torch.tensor(X), torch.tensor(EXTRAS["dose"]).float())[..., 0].sigmoid().detach()
    predictions = result.predictions if result.predictions.ndim == 1 else result.predictions[range(4), LENGTHS - 1, 0]
    assert_allclose(predictions, expected[range(4), LENGTHS - 1], atol=1e-5)
    for wrong in (EXTRAS["dose"][:3], EXTRAS["dose"][:, None]):
        with pytest.raises(ValueError, match=r"extras\['dose'\]"):
            explainer.attribute(X, extras={"dose": wrong})


def test_the_seed_alone_decides(name, result):
    torch.manual_seed(123)
    assert_array_equal(scores(explain(fitted(name))), scores(result))
    if "seed" in inspect.signature(CLASSES[name]).parameters:
        assert not np.array_equal(scores(explain(fitted(name, seed=1))), scores(result))


def test_workers(explainer, result):
    assert_allclose(scores(explain(explainer, n_jobs=2)), scores(result), atol=1e-5)


def test_a_folder_goes_on_where_it_stopped(explainer, result, tmp_path):
    explain(explainer, out=tmp_path)
    kept = (tmp_path / "shard-000000.wx").stat().st_mtime_ns
    (tmp_path / "shard-000002.wx").unlink()
    assert_allclose(scores(explain(explainer, out=tmp_path)), scores(result), atol=1e-5)
    assert_allclose(scores(wx.load(tmp_path)), scores(result), atol=1e-5)
    assert (tmp_path / "shard-000000.wx").stat().st_mtime_ns == kept


def test_save_load_and_select(result, tmp_path):
    result.save(tmp_path / "result.wx")
    loaded = wx.load(tmp_path / "result.wx")
    assert type(loaded) is type(result) and loaded.meta == result.meta and repr(loaded) == repr(result)
    assert loaded.to_frame().equals(result.to_frame())
    assert_array_equal(scores(loaded[[3, 0]]), scores(result)[[3, 0]])


def test_the_model_and_the_random_state_are_left_as_they_were(name):
    model = Risk()
    weights = copy.deepcopy(model.state_dict())
    attributes = [set(vars(module)) for module in model.modules()]
    random_state = torch.get_rng_state()

    explain(fitted(name, model))

    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
