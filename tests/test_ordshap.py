"""OrdShap on models: players, references, targets, budgets and the result."""

import math
from contextlib import nullcontext
from itertools import permutations, product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.overrides import TorchFunctionMode
from zoo import D, H, Net, gru, logits, plain, series

import winordx as wx
from winordx.calling.binding import bind
from winordx.core.inputs import as_inputs
from winordx.games.model_game import ask_together
from winordx.ordshap.explainer import SeriesPlan, moving_players
from winordx.ordshap.solving import OrderSolver


@pytest.fixture
def model():
    return wx.models.GRUClassifier(D, hidden=H).double().eval()


def by_definition(output, x, units, reference, per_feature=False, per_step=False):
    """Gamma, by building each changed series by hand. `units` are lists of steps that move together."""
    owners = [(u, [t]) for u, steps in enumerate(units) for t in steps] if per_step else list(enumerate(units))
    columns = [[f] for f in range(x.shape[1])] if per_feature else [list(range(x.shape[1]))]
    players = [(u, steps, features) for u, steps in owners for features in columns]
    d, gamma = len(players), np.zeros((len(players), len(units)))
    for order in permutations(range(len(units))):
        steps, w = [t for u in order for t in units[u]], {}
        for present in product([0, 1], repeat=d):
            kept = np.zeros(x.shape, bool)
            for (_, own, features), here in zip(players, present):
                kept[np.ix_(own, features)] = here
            stand_in = reference(x[steps]) if callable(reference) else reference
            w[present] = float(np.mean(output(np.where(kept[steps], x[steps], stand_in))))
        for present, i in product(w, range(d)):
            if present[i]:
                gain = w[present] - w[(*present[:i], 0, *present[i + 1 :])]
                gamma[i, order.index(players[i][0])] += gain / (d * math.comb(d - 1, sum(present) - 1))
    return gamma / math.factorial(len(units) - 1)


def risk(model):
    return lambda x: model(torch.tensor(x).reshape(-1, *x.shape[-2:]))[:, -1].sigmoid().detach().numpy()


@pytest.mark.parametrize(
    "steps, call, units, hand",
    [
        (4, {}, [[0], [1], [2], [3]], {}),
        (1, {}, [[0]], {}),
        (5, {"block": 9}, [[0, 1, 2, 3, 4]], {}),
        (7, {"block": 3}, [[0, 1, 2], [3, 4, 5], [6]], {}),
        (3, {"block": 2, "per_feature": True}, [[0, 1], [2]], {"per_feature": True}),
        (5, {"times": [0.5, 0.5, 2, 9, 9]}, [[0, 1], [2], [3, 4]], {"per_step": True}),
        (3, {"times": np.array([["2020-01", "2020-02", "2020-02"]], "datetime64")}, [[0], [1, 2]], {"per_step": True}),
    ],
)
def test_players_equal_the_definition(model, steps, call, units, hand):
    x, mean = series(1, steps).astype(float), series(20).astype(float).mean((0, 1))
    order = wx.OrdShap(model, method="exact").fit(series(20)).attribute(x, **call)
    assert_allclose(order.gamma[0], by_definition(risk(model), x[0], units, mean, **hand), atol=1e-9, rtol=0)
    assert_allclose(order.predictions, risk(model)(x)[0], atol=1e-12)
    assert_allclose(order.base + order.value.sum(1) + order.order_effect, order.predictions, atol=1e-12)


@pytest.mark.parametrize("shape", [(), (D,), (3, D), (4, 3, D)])
def test_references_equal_the_definition(model, shape):
    x, baseline = series(1, 3).astype(float), np.random.default_rng(1).normal(size=shape)
    with pytest.warns(UserWarning, match="varies in time") if len(shape) > 1 else nullcontext():
        order = wx.OrdShap(model, baseline=baseline).attribute(x)
    assert_allclose(order.gamma[0], by_definition(risk(model), x[0], [[0], [1], [2]], baseline), atol=1e-9, rtol=0)


def test_a_model_that_ignores_order():
    model = logits(Net(lambda m, x: m.head(m.inner(x).tanh().amax(1)), inner=nn.Linear(D, H)).double())
    order = wx.OrdShap(model, method="exact").fit(series()).attribute(series(2, 9), block=2)
    assert_allclose([*order.position.ravel(), *order.order_effect], 0, atol=1e-12)
    assert abs(order.value).max() > 1e-3


@pytest.mark.parametrize("options", [{}, {"method": "mc", "budget": 400}, {"method": "ls"}, {"budget": 90}])
def test_padding_is_never_a_player_and_neighbours_do_not_matter(model, options):
    x, lengths = series(3, 9), [9, 3, 7]
    x[np.arange(9) >= np.array(lengths)[:, None]] = np.nan
    explainer = wx.OrdShap(model, baseline=0.0, **options)
    together = explainer.attribute(x, lengths=lengths)
    for s, length in enumerate(lengths):
        alone = explainer.attribute(x[s : s + 1, :length])
        for name in ("value", "position", "value_se", "position_se"):
            assert_allclose(getattr(together, name)[s], np.pad(getattr(alone, name)[0], (0, 9 - length)), atol=1e-9)
            assert not getattr(together, name)[s, length:].any()
    assert together.players.groupby("series").size().tolist() == lengths


@pytest.mark.parametrize("form", ["flat", "with a feature axis", "list", "function"])
def test_tokens_reach_the_model_as_whole_numbers(form):
    model = wx.models.TransformerClassifier(9, hidden=8, heads=2).double().eval()
    x = np.array([[3, 1, 4, 8]])
    given = {"flat": x, "list": [[3, 1, 4, 8]]}.get(form, x[..., None])
    predictor = logits(lambda x: model(torch.as_tensor(x))) if form == "function" else model
    order = wx.OrdShap(predictor, baseline=0).attribute(given)
    expected = by_definition(lambda x: model(torch.tensor(x)[None]).sigmoid().item(), x.T, [[0], [1], [2], [3]], 0)
    assert_allclose(order.gamma[0], expected, atol=1e-9, rtol=0)
    assert order.players["label"].tolist() == ["token 3", "token 1", "token 4", "token 8"]
    with pytest.raises(ValueError, match="tokens, which have no mean"):
        wx.OrdShap(model).fit(given).attribute(given)
    with pytest.raises(ValueError, match="must be a token too"):
        wx.OrdShap(model, baseline=0.5).attribute(given)


def test_the_target_is_the_positive_or_the_predicted_class():
    x = 3 * series(6, 3).astype(float)
    three = wx.models.GRUClassifier(D, hidden=H, n_classes=3).double().eval()
    three.head[3].bias.data.zero_()
    probs = three(torch.tensor(x))[:, -1].softmax(-1).detach().numpy()
    order = wx.OrdShap(three, baseline=0.0).attribute(x)
    assert_array_equal(order.target, probs.argmax(1))
    assert len(set(order.target)) > 1
    assert_allclose(order.predictions, probs.max(1))
    assert_allclose(wx.OrdShap(three, baseline=0.0, target=2).attribute(x).predictions, probs[:, 2])

    for outputs in (1, 2):
        binary = logits(Net(plain, rnn=gru(), head=nn.Linear(H, outputs)).double())
        positive, negative = (wx.OrdShap(binary, baseline=0.0, target=target).attribute(x) for target in (None, 0))
        assert (positive.target == 1).all()
        assert_allclose(positive.gamma, -negative.gamma, atol=1e-12)


def test_fixed_length_models_and_extras():
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    x = series(40, 3).astype(float)
    pipeline = make_pipeline(FunctionTransformer(lambda x: x.reshape(len(x), -1)), LogisticRegression()).fit(
        x, x[:, 2, 0] > 0
    )
    order = wx.OrdShap(pipeline, baseline=0.0).attribute(x[:1])
    expected = by_definition(lambda x: pipeline.predict_proba(x[None])[0, 1], x[0], [[0], [1], [2]], 0)
    assert_allclose(order.gamma[0], expected, atol=1e-9, rtol=0)

    scaled = wx.Predictor(lambda x, gain: gain * x[:, :, 0].sum(1), output="values")
    order = wx.OrdShap(scaled, baseline=0.0).attribute(x[:2], extras={"gain": [2.0, -1.0]})
    assert_allclose(order.value, x[:2, :, 0] * [[2], [-1]], atol=1e-9)


@pytest.mark.filterwarnings("ignore:baseline varies")
@pytest.mark.parametrize("budget", [300, 1024, 5000])
@pytest.mark.parametrize("references", [1, 3])
def test_rows_are_counted_bounded_and_within_the_budget(budget, references):
    model, rows = wx.models.GRUClassifier(D, hidden=H, n_classes=3), []
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    order = wx.OrdShap(model, budget=budget, baseline=series(references, 60, seed=1)).attribute(series(1, 60), block=8)
    assert order.calls[0] + order.meta["probe_calls"] == sum(rows) <= budget
    assert budget / 3 < sum(rows) and max(rows) <= 2**14 // 60 and len(rows) < 12 + sum(rows) / 100


@pytest.mark.parametrize(
    "options, call, message",
    [
        ({"method": "exact"}, {}, "method='exact' needs far too many calls for 14 players.*block="),
        ({"method": "exact", "budget": 100}, {"block": 4}, "method='exact' needs 382 calls"),
        ({"budget": 30}, {}, "budget=30 is too small for 14 players: it takes at least 70"),
        ({"budget": 5}, {"block": 14}, "budget=5 is too small"),
        ({"baseline": None}, {}, r"Call \.fit\(train_x\) first, or pass baseline="),
        ({"baseline": "mean"}, {}, "baseline must hold real numbers"),
        ({"baseline": [0, 0]}, {}, r"baseline must be one number, or have shape \(3,\)"),
        ({"baseline": np.zeros((5, 3))}, {}, r"got \(5, 3\)"),
        ({"baseline": np.nan}, {}, "baseline holds NaN"),
        ({}, {"block": 0}, "block must be at least 1"),
        ({}, {"block": 2, "times": range(14)}, "Pass only one"),
        ({}, {"times": range(13)}, "one entry for each of the 14 steps"),
        ({}, {"times": range(14, 0, -1)}, "must never fall"),
        ({}, {"times": [np.nan] * 14}, "be missing"),
        ({}, {"x": series()[0]}, "3 axes"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_called(options, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wx.OrdShap(lambda x: pytest.fail("called"), **{"baseline": 0.0, **options}).attribute(**{"x": series(), **call})


def test_a_model_that_fails_on_the_reference_or_has_no_single_output():
    with pytest.raises(ValueError, match=r"returned NaN.*baseline="):
        wx.OrdShap(
            wx.Predictor(lambda x: (x / x).sum((1, 2)), output="values", inputs="torch"), baseline=0.0
        ).attribute(series())
    with pytest.raises(ValueError, match=r"returns 3 values.*target="):
        wx.OrdShap(wx.Predictor(lambda x: x[:, -1], output="values"), baseline=0.0).attribute(series())


def test_tables_plots_and_text(model, tmp_path):
    names = [r"$\oops{$", "<img src=x>", "_c"]
    order = wx.OrdShap(model, baseline=0.0).attribute(
        series(2, 7), lengths=[7, 4], block=3, per_feature=True, feature_names=names
    )
    frame = order.to_frame()
    assert frame.loc[7, ["label", "place", "start", "stop", "feature"]].tolist() == [
        "<img src=x>, step 6",
        2,
        6,
        7,
        names[1],
    ]
    assert_array_equal(frame["value"], [*order.value[0], *order.value[1, :6]])
    assert abs(order.top(1, series=0, by="position")["position"].item()) == abs(order.position[0]).max()
    assert "<img" not in str(order.highlight()) and "&lt;img src=x&gt;" in order.highlight()._repr_html_()
    assert not order.value.flags.writeable

    figures = [order.plot(1), order.plot_gamma(1), order.plot_places(players=[0, 2]), order.plot_scatter()]
    assert_allclose([bar.get_width() for bar in figures[0].axes[1].patches], order.position[1, :6])
    assert_array_equal(figures[1].axes[0].images[0].get_array(), order.gamma[1, :6, :2])
    for figure in figures:
        figure.savefig(tmp_path / "figure.png")
    with pytest.raises(ValueError, match="no gamma"):
        wx.OrdShap(model, baseline=0.0, method="ls").attribute(series(1, 6)).plot_gamma()


def values(function):
    return wx.Predictor(function, output="values", inputs="torch")


def same_scores(found, expected, atol=1e-9):
    for name in ("value", "position", "order_effect", "predictions", "base"):
        assert_allclose(getattr(found, name), getattr(expected, name), atol=atol, err_msg=name)


def test_groups_equal_a_model_whose_features_are_the_groups(model):
    x = series(2, 4).astype(float)
    x[..., 2] = 3 * x[..., 0]
    order = wx.OrdShap(model, baseline=0.0, groups={"pair": [0, 2], "single": [1]}).attribute(x, block=2)
    joined = logits(lambda z: model(torch.cat([z, 3 * z[..., :1]], 2)))
    same_scores(order, wx.OrdShap(joined, baseline=0.0).attribute(torch.tensor(x[..., :2]), block=2, per_feature=True))
    assert order.players.loc[2, ["label", "start", "stop", "feature"]].tolist() == ["pair, steps 2 to 3", 2, 4, "pair"]
    assert_array_equal(order.by_cell()[1, 3], order.value[1, [2, 3, 2]])


def test_a_feature_in_no_group_moves_but_is_never_removed(model):
    x = series(1, 3).astype(float)
    order = wx.OrdShap(model, baseline=0.0, groups=[[1, 2]]).attribute(x)
    beside = logits(lambda z, first: model(torch.cat([first, z], 2)))
    same_scores(order, wx.OrdShap(beside, baseline=0.0).attribute(x[..., 1:], extras={"first": wx.PerStep(x[..., :1])}))
    assert_allclose(order.base, risk(model)(x * [1, 0, 0])[0])
    assert np.isnan(order.by_cell()[..., 0]).all() and order.players["stop"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "groups, call, message",
    [
        ([[0, 1], [1]], {}, "more than once"),
        ([["pulse"]], {}, "not among the features"),
        ([[0]], {"per_feature": True}, "Pass only one"),
    ],
)
def test_bad_groups(groups, call, message):
    with pytest.raises(ValueError, match=message):
        wx.OrdShap(lambda x: pytest.fail("called"), baseline=0.0, groups=groups).attribute(series(), **call)


@pytest.mark.parametrize("budget", [None, 400])
def test_placements_add_up_and_keep_to_the_budget(model, budget, tmp_path):
    explainer = wx.OrdShap(model, baseline=0.0, placement=True, budget=budget, groups={"a": [0], "b": [1, 2]})
    order = explainer.attribute(series(2, 5), lengths=[5, 2])
    assert_allclose(order.base + order.value.sum(1) + order.placement.sum(1), order.predictions, atol=1e-12)
    assert order.calls.max() + order.meta["probe_calls"] <= (budget or np.inf)
    assert not order.placement[1, 4:].any()
    assert_allclose([bar.get_width() for bar in order.plot(0).axes[2].patches], order.placement[0])
    assert abs(order.top(1, series=0, by="placement")["placement"].item()) == abs(order.placement[0]).max()
    order.save(tmp_path / "order.wx")
    assert wx.load(tmp_path / "order.wx").to_frame().equals(order.to_frame())


@pytest.mark.parametrize("removed", [None, 0])
@pytest.mark.parametrize("budget", [None, 200])
def test_a_masked_sum_has_no_order_effect(removed, budget):
    x = series(2, 12).astype(float)
    mask = series(2, 12, seed=1) > 0
    masked_sum = values(lambda x, mask: (x * mask).sum((1, 2)))
    extras = {"mask": wx.PerStep(mask, removed=removed)}
    order = wx.OrdShap(masked_sum, baseline=0.0, budget=budget).attribute(x, extras=extras, block=3)
    assert_allclose(order.value, (x * mask).reshape(2, 4, -1).sum(2), atol=1e-9)
    assert_allclose([*order.position.ravel(), *order.order_effect], 0, atol=1e-9)


def test_a_mask_that_says_removed_equals_a_further_feature(model):
    x = series(2, 5).astype(float)
    x[..., 2] = x[..., 2] > 0
    with_mask = logits(lambda z, mask: model(torch.cat([z, mask[..., :1]], 2)))
    extras = {"mask": wx.PerStep(x[..., [2, 2]], removed=0)}
    order = wx.OrdShap(with_mask, baseline=0.5).attribute(x[..., :2], extras=extras, lengths=[5, 3], block=2)
    plain_order = wx.OrdShap(model, baseline=[0.5, 0.5, 0]).attribute(x, lengths=[5, 3], block=2)
    same_scores(order, plain_order)
    assert_array_equal(order.calls, plain_order.calls)


def test_time_gaps_move_with_their_steps_and_are_never_removed(model):
    x = series(1, 4).astype(float)
    with_gaps = logits(lambda z, gap: model(torch.cat([z, gap[..., None]], 2)))
    order = wx.OrdShap(with_gaps, baseline=0.0).attribute(x[..., :2], extras={"gap": wx.PerStep(x[..., 2])})
    expected = by_definition(risk(model), x[0], [[0], [1], [2], [3]], lambda moved: moved * [0, 0, 1])
    assert_allclose(order.gamma[0], expected, atol=1e-9, rtol=0)
    assert_allclose(order.base + order.value.sum(1) + order.order_effect, risk(model)(x)[0], atol=1e-12)


def test_a_categorical_feature_is_replaced_by_its_commonest_code():
    seen = set()

    def alarm(x):
        seen.update(x[..., 0].flatten().tolist())
        return 4.0 * (x[..., 0] == 2).sum(1) + (x[..., 0] == 5).sum(1)

    train = np.random.default_rng(0).choice([0.0, 1, 1, 1, 4, 5], (50, 4, 1))
    explainer = wx.OrdShap(values(alarm)).fit(train, categorical=[0])
    order = explainer.attribute(np.array([[[0.0], [5], [2], [4]]]))
    assert_allclose(order.value, [[0, 1, 4, 0]], atol=1e-9)
    assert seen == {0, 1, 2, 4, 5}
    with pytest.raises(ValueError, match="the code 3, which training never had"):
        wx.OrdShap(values(alarm), baseline=3.0).fit(train, categorical=[0]).attribute(train[:1])


def test_a_target_by_name_or_by_horizon_and_variable():
    from sklearn.linear_model import LogisticRegression

    x = series(30, 3).astype(float)
    weather = LogisticRegression().fit(x.reshape(30, -1), ["sun", "rain", "snow"] * 10)
    order = wx.OrdShap(wx.Predictor(weather, context=3, per_step=False), baseline=0.0, target="snow").attribute(x[:2])
    assert_allclose(order.predictions, weather.predict_proba(x[:2].reshape(2, -1))[:, 1])
    assert "class snow" in repr(order) and order.meta["output_name"] == "snow"

    forecaster = wx.Predictor(lambda z: z.cumsum(1)[:, -2:].square(), output="values", inputs="torch", per_step=False)
    order = wx.OrdShap(forecaster, baseline=0.0, target=(0, 2)).attribute(x[:2])
    same_scores(order, wx.OrdShap(values(lambda z: z[:, :2, 2].sum(1).square()), baseline=0.0).attribute(x[:2]))


def test_series_share_the_calls_of_the_model(model):
    x = series(30, 3)
    batches = []
    model.register_forward_pre_hook(lambda _, given: batches.append(len(given[0])))
    order = wx.OrdShap(model, baseline=0.0).attribute(x)
    assert batches[-1] == 30 * 34 and sum(batches) == order.calls.sum() + order.meta["probe_calls"]
    same_scores(order[[17]], wx.OrdShap(model, baseline=0.0).attribute(x[17:18]))


def test_series_with_different_players_and_targets_share_a_call():
    three = wx.models.GRUClassifier(D, hidden=H, n_classes=3).double().eval()
    three.head[3].bias.data.zero_()
    x = 3 * series(4, 6).astype(float)
    times = np.array([[0, 0, 0, 0, 0, 0], [0, 1, 2, 3, 4, 5], [0, 0, 1, 1, 1, 2], [0, 1, 1, 1, 1, 1]])
    explainer = wx.OrdShap(three, baseline=np.stack([np.zeros((6, D)), np.ones((6, D))]), budget=500)
    together = explainer.attribute(x, times=times)
    assert len(set(together.target)) > 1
    for row in range(4):
        alone = explainer.attribute(x[[row]], times=times[row])
        same_scores(together[[row]], alone)
        assert together.calls[row] == alone.calls[0]


class AsOnADevice(TorchFunctionMode):
    """Counts transfers, and fails on float64 in any tensor that has not come back through `.cpu()`."""

    def __init__(self):
        super().__init__()
        self.on_host = {}
        self.transfers = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        comes_back = function is torch.Tensor.cpu
        source = args[0][0] if function is torch.stack else args[0] if args else None
        self.transfers += comes_back and id(source) not in self.on_host
        for tensor in filter(torch.is_tensor, result if isinstance(result, tuple) else [result]):
            if comes_back or id(source) in self.on_host:
                self.on_host[id(tensor)] = tensor
            else:
                assert tensor.dtype != torch.float64, function
        return result


def test_the_games_need_no_float64_on_the_device_and_one_transfer_a_batch():
    x = series(20, 3).astype(float)
    model = wx.models.GRUClassifier(D, hidden=H).eval()
    inputs = as_inputs(x)
    solver = OrderSolver()
    plans = [SeriesPlan(solver, inputs, row, moving_players(np.arange(3)), np.zeros((1, 3, D))) for row in range(20)]
    cases = np.array([[True, False, True], [True, True, False]]), np.array([[2, 0, 1]] * 2)
    with bind(wx.Predictor(model), inputs) as bound, AsOnADevice() as device:
        games = [plan.on(bound, target=1) for plan in plans]
        outputs = ask_together([(game, game.rows_for(*cases)) for game in games])
    assert device.transfers == 1
    moved = np.stack([0 * x[:, 1], x[:, 2], x[:, 0]], 1).astype(np.float32)
    assert_allclose([outputs[row][0, 0] for row in range(20)], risk(model)(moved)[:, 0], atol=1e-6)


def test_a_folder_is_refused_for_other_groups_or_placements(model, tmp_path):
    options = {"baseline": 0.0, "groups": {"a": [0], "b": [1, 2]}, "placement": True}
    x = series(3, 2)
    kept = wx.OrdShap(model, **options).attribute(x, out=tmp_path)
    assert_allclose(kept.placement, wx.OrdShap(model, **options).attribute(x).placement, atol=1e-12)
    for other in ({"groups": {"a": [0, 1], "b": [2]}}, {"placement": False}):
        with pytest.raises(ValueError, match=f"differs in {next(iter(other))}"):
            wx.OrdShap(model, **options | other).attribute(x, out=tmp_path)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_a_features_unit_changes_nothing(model, scale):
    units = np.array([1, scale, 1])
    train = series(20, 2).astype(float)
    rescaled = logits(lambda z: model(torch.as_tensor(z) / torch.tensor(units)))
    order = wx.OrdShap(rescaled, placement=True).fit(train * units).attribute(train[:2] * units, per_feature=True)
    expected = wx.OrdShap(model, placement=True).fit(train).attribute(train[:2], per_feature=True)
    same_scores(order, expected)
    assert order.top(6)["label"].equals(expected.top(6)["label"]) and repr(order) == repr(expected)


def test_a_tiny_output_is_printed_and_drawn_at_its_own_scale():
    order = wx.OrdShap(values(lambda x: 1e-15 * x.sum((1, 2))), baseline=0.0).attribute(np.array([[[1.0], [3.0]]]))
    assert "prediction 4e-15 = base 0 + values 4e-15" in repr(order)
    assert order.plot().axes[0].get_xlim()[1] < 4e-15


def test_a_cohort_summary_by_subgroup():
    x = series(6, 3).astype(float)
    weights = torch.tensor([2.0, 0, -1], dtype=torch.float64)
    later_counts_more = values(lambda z: (z @ weights) @ torch.arange(3.0, dtype=torch.float64))
    order = wx.OrdShap(later_counts_more, baseline=0.0).attribute(
        x, block=3, per_feature=True, feature_names=list("abc")
    )
    totals = np.einsum("stf,t,f->sf", x, np.arange(3), weights.numpy())
    summary = order.summary(by=["old", "young"] * 3).set_index(["subgroup", "feature"])
    assert_allclose(summary.loc["young", "direction"][list("abc")], totals[1::2].mean(0), atol=1e-9)
    assert_allclose(summary.loc["old", "size"][list("abc")], abs(totals[::2]).mean(0), atol=1e-9)
    assert order.plot_summary(by=["old", "young"] * 3).axes

    by_step = wx.OrdShap(later_counts_more, baseline=0.0).attribute(x).summary()
    assert by_step["feature"].tolist() == ["all features"]
    assert_allclose(by_step["position"], (x @ weights.numpy()).sum(1).mean())


def test_evaluate_takes_an_order_explanation(model):
    x = series(3, 4).astype(float)
    order = wx.OrdShap(model, baseline=0.0, placement=True, budget=400).attribute(x, per_feature=True)
    cells = abs(order.value + order.placement).reshape(x.shape)
    table = wx.evaluate(model, x, {"order": order, "cells": cells}, k=2, strategies=["mean"], background=x)
    by_method = table.groupby("method")["value"].apply(list)
    assert_allclose(by_method["order"], by_method["cells"])
