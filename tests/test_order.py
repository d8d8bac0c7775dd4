"""OrdShap's direct questions about order, and its estimators for long series."""

import warnings
from itertools import permutations

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import winordx as wx
from winordx.ordshap import Game, solve
from winordx.ordshap.exact import summary_weights
from winordx.ordshap.solving import OrderSolver, Price
from winordx.paper.ordshap_tables import closed_form_game


class Counted:
    """A function of NumPy series that counts its rows."""

    def __init__(self, function):
        self.function, self.rows = function, 0

    def __call__(self, x):
        self.rows += len(x)
        return self.function(x)

    @property
    def predictor(self):
        return wx.Predictor(self, output="values", inputs="numpy")


def tangled(x):
    x = np.nan_to_num(x, nan=0.7).sum(2)
    return np.tanh(x @ np.cos(np.arange(x.shape[1]))) + (x[:, 1:] * x[:, :-1] ** 2).sum(1) / 10


def series(steps, features=1, seed=0):
    return np.random.default_rng(seed).normal(size=(1, steps, features))


def in_order(x, units, order):
    return tangled(x[:, [step for unit in order for step in units[unit]]])[0]


CUTS = [
    ({}, [[0], [1], [2], [3], [4]], range(5)),
    ({"block": 2}, [[0, 1], [2, 3], [4]], range(3)),
    ({"times": [0, 0, 1, 2, 3]}, [[0, 1], [2], [3], [4]], [0, 0, 1, 2, 3]),
]


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("call, units, unit_of", CUTS)
def test_moves_and_pairs_equal_enumeration(call, units, unit_of, missing):
    x = series(5, 2)
    x[0, 3, 0] = np.nan if missing else 1
    explainer = wx.OrdShap(Counted(tangled).predictor, baseline=0.0, moves=True, interactions=9)
    order = explainer.attribute(x, **call)
    for player, unit in enumerate(unit_of):
        others = [other for other in range(len(units)) if other != unit]
        expected = [in_order(x, units, [*others[:place], unit, *others[place:]]) for place in range(len(units))]
        assert_allclose(order.moves[0, player], expected, atol=1e-12)

    unit_named = dict(zip(order.players["label"], unit_of))
    pairs = order.interactions(0)
    assert len(pairs) == sum(a < b for a in unit_of for b in unit_of)
    for a, b, effect, se in pairs.itertuples(index=False):
        a, b = unit_named[a], unit_named[b]
        adjacent = [each for each in permutations(range(len(units))) if each.index(b) == each.index(a) + 1]
        swapped = [[{a: b, b: a}.get(unit, unit) for unit in each] for each in adjacent]
        gaps = [in_order(x, units, one) - in_order(x, units, other) for one, other in zip(adjacent, swapped)]
        assert effect == pytest.approx(np.mean(gaps), abs=1e-12) and se == 0 and a < b


def test_a_pair_without_value_is_found_and_bystanders_get_nothing():
    game = Game(lambda z, place: z[:, 3] * z[:, 8] * np.sign(place[:, 8] - place[:, 3]) + 0.1 * z[:, :2].sum(1), 12)
    pairs = OrderSolver(interactions=4).solve(game, np.random.default_rng(0), Price()).pairs
    assert pairs.players.tolist() == [0, 1, 3, 8]
    assert_allclose(pairs.effects[np.triu_indices(4, 1)], [0, 0, 0, 0, 0, 2], atol=1e-12)
    assert (pairs.errors[np.triu_indices(4, 1)] > 0).all()


@pytest.mark.parametrize("references", [1, 3])
def test_the_smallest_budget_named_pays_for_moves_pairs_and_placements(references):
    options = {"baseline": np.arange(references)[:, None, None] * np.ones((12, 1)), "placement": True}
    options |= {"moves": True, "interactions": 3}
    model = Counted(tangled)
    with pytest.raises(ValueError, match="of which moves=True takes 121") as refusal:
        wx.OrdShap(model.predictor, budget=150, **options).attribute(series(12))
    assert model.rows == 0
    least = int(str(refusal.value).split("at least ")[1].split(", of")[0].replace(",", ""))
    for budget in (least, 3000):
        model.rows = 0
        with warnings.catch_warnings(action="ignore"):
            wx.OrdShap(model.predictor, budget=budget, **options).attribute(series(12))
        assert model.rows <= budget


def test_moves_and_pairs_change_no_other_number_and_survive_a_folder(tmp_path):
    x, lengths = np.concatenate([series(9), series(9, seed=1), series(9, seed=2)]), [9, 3, 1]
    predictor = Counted(tangled).predictor
    plain = wx.OrdShap(predictor, baseline=0.0).attribute(x, lengths=lengths)
    explainer = wx.OrdShap(predictor, baseline=0.0, moves=True, interactions=4)
    order = explainer.attribute(x, lengths=lengths)
    explainer.attribute(x, lengths=lengths, out=tmp_path / "order")
    loaded = wx.load(tmp_path / "order")
    assert_array_equal(order.value, plain.value)
    assert_allclose(loaded.moves, order.moves)
    assert not order.moves[1, 3:].any() and not order.moves[1, :, 3:].any()
    assert [len(loaded.interactions(row)) for row in range(3)] == [6, 3, 0]
    assert loaded[1].interactions().equals(loaded.interactions(1))
    assert len(loaded.plot_interactions(0).axes[0].patches) == 6
    assert_allclose(loaded.plot_moves(1).axes[0].images[0].get_array(), order.moves[1, :3, :3] - order.predictions[1])
    for refused, message in [(plain.plot_moves, "moves=True"), (plain.plot_interactions, "interactions=")]:
        with pytest.raises(ValueError, match=message):
            refused()


@pytest.mark.parametrize("options", [{"moves": 1}, {"interactions": 1}, {"interactions": True}, {"scale": "logit"}])
def test_bad_options(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        wx.OrdShap(len, **options)


def test_log_odds_of_a_logistic_model_are_its_terms():
    x = series(4)
    model = wx.Predictor(lambda x: (x[..., 0] @ np.arange(4.0))[:, None], output="logits", inputs="numpy")
    order = wx.OrdShap(model, baseline=0.0, scale="auto").attribute(x)
    assert_allclose([order.value, order.position], [1.5 * x[..., 0], x[..., 0]], atol=1e-12)
    assert "log-odds of class 1" in repr(order)
    assert_allclose(wx.OrdShap(model, baseline=0.0).attribute(x).predictions, 1 / (1 + np.exp(-order.predictions)))


def misses(estimates, exact):
    """For value and position: the squared error as a share of the signal, and the share within two errors."""
    scores = np.array([np.vstack([each.value, each.position]) for each in estimates])
    errors = np.array([np.vstack([each.value_se, each.position_se]) for each in estimates])
    squared = np.square(scores - exact).sum(2).mean(0) / np.square(exact).sum(1)
    return squared, (np.abs(scores - exact) <= 2 * errors).mean((0, 2))


@pytest.mark.parametrize("shape", ["rising", "recent", "nearly blind"])
@pytest.mark.parametrize("players, budget", [(31, 1000), (30, 6000)])
def test_adaptive_errors_cover(shape, players, budget):
    game, gamma = closed_form_game(players, 3, shape)
    runs = [solve(game, budget=budget, seed=seed) for seed in range(8)]
    assert {run.estimator for run in runs} == {"adaptive mc"} and max(run.calls for run in runs) <= budget
    assert (misses(runs, summary_weights(players) @ gamma.T)[1] > 0.9).all()
    if budget == 6000:
        assert_allclose(summary_weights(players) @ runs[0].gamma.T, [runs[0].value, runs[0].position], atol=1e-12)


def test_samples_go_to_the_places_that_matter():
    game, gamma = closed_form_game(100, 3, "recent")
    exact = summary_weights(100) @ gamma.T
    adaptive = [solve(game, budget=18_000, seed=seed) for seed in range(2)]
    walks = [solve(game, budget=20_000, method="mc", seed=seed) for seed in range(2)]
    assert (4 * misses(adaptive, exact)[0] < misses(walks, exact)[0]).all()


@pytest.mark.parametrize("players, places", [(21, 21), (24, 24), (40, 2), (40, 3), (45, 9)])
def test_a_game_without_interactions_stays_exact(players, places):
    gamma = np.random.default_rng(0).normal(size=(players, places)) * (np.arange(players) > 0)[:, None]
    game = Game(lambda z, at: (z * gamma[np.arange(players), at]).sum(1), players, units=np.arange(players) % places)
    for budget in (max(26 * players, 3 * players * places), None):
        estimate = solve(game, budget=budget)
        assert estimate.estimator == "adaptive mc" and estimate.calls <= (budget or 200 * players)
        assert_allclose(estimate.gamma, gamma, atol=1e-9)


ROWS = []  # given to the last `Tokens`


class Tokens(nn.Module):
    """T + T² / 2, for a sum T of bent embeddings weighed by place. Its gamma has a closed form."""

    def __init__(self, steps=64, flaw=None, rough=False):
        super().__init__()
        table = np.random.default_rng(1).normal(size=(200, 3)) * (np.arange(200) > 0)[:, None]
        self.embedding = nn.Embedding.from_pretrained(torch.tensor(table))
        self.weights = torch.linspace(0.2, 2, steps).double()[:, None]
        if rough:
            self.weights = torch.tensor(np.random.default_rng(2).normal(0.3, 0.4, (steps, 1)))
        self.flaw = flaw
        ROWS.clear()

    def terms(self, tokens):
        states = self.embedding.weight[tokens] if self.flaw == "indexed" else self.embedding(tokens)
        return (states * self.weights).tanh().sum(-1) / 12

    def forward(self, x):
        terms = self.terms(x)
        ROWS.append(len(x) * (3 if terms.requires_grad else 1))
        total = terms.sum(1)
        output = total + (total.detach() if self.flaw == "detached" else total) ** 2 / 2
        return output + (x == 7).sum(1) * (self.flaw == "rule")

    def exact(self, tokens):
        steps = len(tokens)
        alone = self.terms(torch.tensor(tokens)[:, None].expand(steps, steps)).numpy()
        others = (alone.sum() - alone.sum(0) - alone.sum(1, keepdims=True) + alone) / (steps - 1)
        gamma = alone + alone * (alone + others) / 2 + (tokens == 7)[:, None] * (self.flaw == "rule")
        return summary_weights(steps) @ gamma.T


TOKENS = np.arange(1, 65)


def explain(model, tokens=TOKENS, **options):
    return wx.OrdShap(wx.Predictor(model, output="values"), baseline=0, **options).attribute(tokens[None])


def test_gradients_beat_calls_within_the_budget():
    model = Tokens(rough=True)
    runs = [explain(model, budget=2048, seed=seed) for seed in range(4)]
    assert {run.meta["estimator"] for run in runs} == {"gradients"}
    assert 4 * 1900 < sum(ROWS) <= 4 * 2048
    squared, covered = misses(runs, model.exact(TOKENS))
    with pytest.warns(UserWarning, match="method='mc' needs"):
        walks = [explain(model, budget=2048, seed=seed, method="mc") for seed in range(4)]
    assert (3 * squared < misses(walks, model.exact(TOKENS))[0]).all() and (covered > 0.9).all()
    assert_allclose(runs[0].base + runs[0].value.sum() + runs[0].order_effect, runs[0].predictions)


def test_where_slopes_are_biased_their_errors_say_so_and_auto_takes_calls():
    model, tokens = Tokens(128), np.arange(1, 129)  # T is near -2, so the two terms of each gain nearly cancel
    with warnings.catch_warnings(action="ignore"):
        by_gradients, auto = (explain(model, tokens, budget=3000, method=method) for method in ("gradients", "auto"))
    assert (misses([by_gradients], model.exact(tokens))[1] > 0.9).all()
    assert "more accurate" in auto.meta["skipped"]["gradients"] and auto.calls[0] <= 3000
    assert misses([auto], model.exact(tokens))[0][0] < 0.1


@pytest.mark.parametrize("flaw", ["indexed", "detached", "rule"])
def test_what_gradients_miss_is_found_by_calls(flaw):
    model = Tokens(flaw=flaw)
    order = explain(model, budget=3000)
    assert order.meta["estimator"] == "adaptive mc" and order.meta["skipped"]["gradients"]
    assert 2800 < sum(ROWS) <= 3000
    squared, covered = misses([order], model.exact(TOKENS))
    assert squared[0] < 0.05 and (covered > 0.85).all()
    with pytest.raises(ValueError, match="method='gradients' cannot be used"):
        explain(model, method="gradients")


def test_a_rule_about_one_token_at_a_few_places_is_noticed():
    class Late(Tokens):
        def forward(self, x):
            return super().forward(x) + (x[:, -8:] == 7).sum(1)

    order = explain(Late(rough=True), budget=4000)
    assert "other way than through an embedding" in order.meta["skipped"]["gradients"]


def test_slopes_that_real_removals_contradict_are_given_up():
    def blends_count_more(x):
        return x.sum((1, 2)) * (1 + (x * (1 - x)).sum((1, 2)) / 2)

    predictor = wx.Predictor(blends_count_more, output="values", inputs="torch")
    order = wx.OrdShap(predictor, baseline=0.0, budget=3000).attribute(np.ones((1, 60, 1)))
    assert "disagree" in order.meta["skipped"]["gradients"] and order.calls[0] <= 3000
    assert_allclose(order.value, 1)


def test_a_function_without_gradients_says_so():
    with pytest.raises(ValueError, match="does not take tensors"):
        solve(Game(lambda z, place: z.sum(1), 9), method="gradients")


@pytest.mark.parametrize("budget", [500, 2048, 9000, 13_000])
def test_equal_tokens_get_equal_scores(budget):
    tokens, model = np.arange(64) % 9 + 1, Tokens()
    order = explain(model, tokens, budget=budget + 100)
    assert_array_equal(order.value[0, :55], order.value[0, 9:])
    assert misses([order], model.exact(tokens))[0][0] < 0.1


@pytest.mark.parametrize("call", [{}, {"block": 2}, {"per_feature": True}, {"times": np.arange(25) // 2}])
def test_gradients_with_references_missing_cells_and_shared_places(call):
    x = series(25, 2)
    x[0, 3, 1] = np.nan
    rows = []

    def weighted(x):
        rows.append(len(x) * (3 if x.requires_grad else 1))
        return (x.nan_to_num().sum(2) * torch.linspace(1, 2, 25)).sum(1)

    predictor = wx.Predictor(weighted, output="values", inputs="torch")
    baseline = np.array([-0.2, 0.4])[:, None, None] * np.ones((25, 2))
    order = wx.OrdShap(predictor, baseline=baseline, method="gradients", budget=6000).attribute(x, **call)
    assert sum(rows) <= 6000
    cells = np.nan_to_num(x[0] - 0.1)
    sums = cells.ravel() if call.get("per_feature") else np.add.reduceat(cells.sum(1), order.players["start"])
    assert_allclose(order.value[0], 1.5 * sums, atol=0.1)


@pytest.mark.parametrize("flaw, estimator", [(None, "gradients"), ("indexed", "adaptive mc")])
def test_tol_stops_gradients_and_adaptive_calls_early(flaw, estimator):
    order = explain(Tokens(110, flaw, rough=True), np.arange(1, 111), tol=0.2)
    assert order.meta["estimator"] == estimator
    assert order.calls[0] < 22_000 and order.value_se.max() <= 0.2 * np.abs(order.value).max()


def test_noise_is_marked_in_tables_and_figures():
    game_x = series(12)
    order = wx.OrdShap(Counted(tangled).predictor, baseline=0.0, budget=700).attribute(game_x)
    is_noise = np.abs(order.position[0]) < 1.96 * order.position_se[0]
    assert 0 < is_noise.sum() < 12
    assert order.to_frame()["position_within_noise"].tolist() == is_noise.tolist()
    assert f"and {is_noise.sum()} positions" in repr(order) and "within its noise" in str(order.highlight())
    bars = order.plot().axes[1]
    assert [patch.get_facecolor() == (1, 1, 1, 1) for patch in bars.patches] == is_noise.tolist()
    assert "within its noise" in bars.get_title("right") and "noise" in order.plot_scatter().get_supxlabel()

    exact = wx.OrdShap(Counted(lambda x: x.sum((1, 2))).predictor, baseline=0.0).attribute(series(3))
    assert not exact.to_frame()["position_within_noise"].any() and "noise" not in repr(exact)


@pytest.mark.parametrize("options", [{"budget": 320}, {"budget": 1000}, {"budget": 1000, "method": "ls"}])
def test_scores_that_are_all_noise_name_a_budget_that_does(options):
    weights, x = np.random.default_rng(0).normal(size=100), series(100)
    predictor = Counted(lambda x: x[..., 0] @ (weights - weights.mean() + 0.02)).predictor
    with pytest.warns(UserWarning, match="mostly noise") as caught:
        wx.OrdShap(predictor, baseline=0.0, **options).attribute(x)
    budget = int(str(caught[0].message).split("budget=")[1].split(", or")[0].replace(",", ""))
    assert_allclose(
        wx.OrdShap(predictor, baseline=0.0, budget=min(budget, 40_000)).attribute(x).value, 0.02 * x[..., 0]
    )


def test_a_long_fit_shows_a_bar(capsys):
    explainer = wx.OrdShap(Counted(lambda x: x.sum((1, 2))).predictor, baseline=0.0, budget=2400)
    with warnings.catch_warnings(action="ignore"):
        explainer.attribute(series(400))
    assert "Fitting" in capsys.readouterr().err
