"""OrdShap's estimators on games: the definition, the axioms, the budget and the error bars."""

import math
import re
import warnings
from itertools import combinations, permutations

import numpy as np
import pytest
from numpy.testing import assert_allclose

from winordx.ordshap import Game, solve
from winordx.ordshap.estimates import summary_weights
from winordx.ordshap.exact import exact_calls, literal_gamma
from winordx.paper.estimators import closed_form_game, network_game, seven_players

SAMPLERS = [{"method": "mc"}, {"method": "ls"}, {"permutations": 1}, {"permutations": 2}, {"permutations": 3}]


def random_function(players, seed, absent_matter=False):
    """A game with interactions of every order."""
    rng = np.random.default_rng(seed)
    table, mixing = rng.normal(size=(players, players, 4)), rng.normal(size=4)

    def function(present, place):
        state = (present[..., None] * table[np.arange(players), place]).sum(1)
        return np.sin(state + 1) @ mixing + absent_matter * present.any(1) * place[:, 0] ** 2

    return function


@pytest.mark.parametrize("absent_matter", [False, True])
@pytest.mark.parametrize("units", [[0], [0, 1], [0, 0], [0, 1, 2, 3, 4], [0, 0, 1, 2, 2], [7, 3, 7, 3], [2, 0, 1]])
def test_exact_equals_the_definition(units, absent_matter):
    game = Game(random_function(len(units), 0, absent_matter), len(units), units=units, absent_matter=absent_matter)
    exact, gamma = solve(game, method="exact"), literal_gamma(game)
    assert_allclose(exact.gamma, gamma, atol=1e-9, rtol=0)
    assert_allclose(exact.value, gamma.mean(1), atol=1e-9, rtol=0)
    slopes = np.polyfit(np.arange(game.places), gamma.T, 1)[0] if game.places > 1 else 0
    assert_allclose(exact.position, slopes, atol=1e-9, rtol=0)
    assert exact.calls == exact_calls(game) and not exact.value_se.any()


@pytest.mark.parametrize("seed", range(8))
def test_the_four_axioms(seed):
    d = 3 + seed % 3
    f, g = random_function(d, seed), random_function(d, seed + 100)
    first, second = solve(Game(f, d), method="exact"), solve(Game(g, d), method="exact")

    orders = np.array(list(permutations(range(d))))
    mean_full, nobody = f(np.ones(orders.shape, bool), orders).mean(), f(np.zeros((1, d), bool), orders[:1])[0]
    assert_allclose(first.value.sum(), mean_full - nobody, atol=1e-9)
    assert_allclose(first.order_effect, f(np.ones((1, d), bool), orders[:1])[0] - mean_full, atol=1e-9)

    both = solve(Game(lambda *row: f(*row) - 2 * g(*row), d), method="exact")
    assert_allclose(both.gamma, first.gamma - 2 * second.gamma, atol=1e-9)

    swap = [1, 0, *range(2, d)]
    symmetric = solve(Game(lambda z, place: f(z, place) + f(z[:, swap], place[:, swap]), d), method="exact")
    assert_allclose(symmetric.gamma[0], symmetric.gamma[1], atol=1e-9)

    null = solve(Game(lambda z, place: f(z & (np.arange(d) != 1), place), d), method="exact")
    assert_allclose(null.gamma[1], 0, atol=1e-9)
    assert abs(null.gamma[0]).max() > 1e-3


@pytest.mark.parametrize("seed", range(4))
def test_a_game_that_ignores_order_has_ordinary_shapley_values(seed):
    worth = np.random.default_rng(seed).normal(size=32)
    game = Game(lambda present, place: worth[present @ 2 ** np.arange(5)], 5, absent_matter=False)
    shapley = [
        sum(
            (worth[sum(2**j for j in (*others, i))] - worth[sum(2**j for j in others)]) / (5 * math.comb(4, size))
            for size in range(5)
            for others in combinations(set(range(5)) - {i}, size)
        )
        for i in range(5)
    ]
    exact = solve(game)
    assert_allclose(exact.value, shapley, atol=1e-9)
    assert_allclose([*exact.position, exact.order_effect], 0, atol=1e-9)
    for options in SAMPLERS:
        found = solve(game, budget=1000, **options)
        assert_allclose([found.value.sum(), found.order_effect], [worth[-1] - worth[0], 0], atol=1e-9)


@pytest.mark.parametrize("options", SAMPLERS)
@pytest.mark.parametrize("units", [range(9), [0, 0, 1, 2, 2, 2, 3, 4, 5], [0] * 9, range(8, -1, -1)])
def test_every_estimator_recovers_straight_lines(options, units):
    a, b = np.random.default_rng(0).normal(size=(2, 9))
    middle = (len(set(units)) - 1) / 2
    game = Game(lambda z, place: 5 + (z * (a + b * (place - middle))).sum(1), 9, units=list(units))
    found = solve(game, budget=400, **options)
    assert_allclose([found.value, found.position], [a, b * (middle > 0)], atol=1e-6)


@pytest.mark.parametrize("options", [{"method": "mc"}, {"permutations": 2}, {"permutations": 1}])
@pytest.mark.parametrize("units, absent_matter", [(range(6), False), ([0, 0, 1, 2, 2, 3], False), (range(6), True)])
def test_sampling_converges_to_the_true_importance(options, units, absent_matter):
    game = Game(random_function(6, 1, absent_matter), 6, units=list(units), absent_matter=absent_matter)
    exact = solve(game, method="exact")
    found = solve(game, budget=min(60_000, exact.calls - 1) if "method" not in options else 60_000, **options)
    for name in ("value", "position", "order_effect"):
        assert np.all(abs(getattr(found, name) - getattr(exact, name)) <= 4 * getattr(found, f"{name}_se"))
    assert found.position_se.max() < 0.4 * abs(exact.position).max()


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.filterwarnings("ignore:method='mc' needs")
def test_the_budget_is_never_exceeded(seed):
    rng, rows = np.random.default_rng(seed), []
    d = int(rng.integers(1, 14))
    budget, inner = int(np.exp(rng.uniform(2, 8.5))), random_function(d, seed)

    def counted(present, place):
        rows.append(len(present))
        return inner(present, place)

    game = Game(counted, d, units=rng.integers(d, size=d) if seed % 3 == 0 else None, absent_matter=seed % 2 == 0)
    for options in [{}, *SAMPLERS, {"tol": 1e-9}, {"tol": 1e-9, "method": "mc"}]:
        rows.clear()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "tol=")
            try:
                found = solve(game, budget=budget, **options)
            except ValueError as error:
                least = int(re.search(r"(?:at least|needs) ([\d,]+)", str(error))[1].replace(",", ""))
                assert not rows and least > budget
                assert solve(game, budget=least, **options).calls <= least
            else:
                assert found.calls == sum(rows) <= budget
                assert np.isfinite([found.value, found.position, found.value_se, found.position_se]).all()


@pytest.mark.parametrize("options", [{}, {"method": "mc"}, {"permutations": 2}])
def test_tol_stops_early_or_warns(options):
    game = network_game(10, 3)
    found = solve(game, tol=0.1, budget=10**6, **options)
    assert found.calls < 10**5 and found.value_se.max() <= 0.1 * abs(found.value).max()
    with pytest.warns(UserWarning, match="tol=1e-05 was not reached"):
        solve(game, tol=1e-5, budget=3000, **options)


def test_auto_beats_independent_pairs_and_its_intervals_hold():
    table = seven_players(networks=32, repeats=5, budgets=[1024]).groupby("estimator")
    auto, pairs = table.get_group("auto"), table.get_group("independent pairs")
    for name in ("value", "position"):
        assert np.exp(np.log(pairs[f"{name}_error"]).mean() - np.log(auto[f"{name}_error"]).mean()) >= 7
        assert 0.9 <= auto[f"{name}_coverage"].mean() <= 0.99


@pytest.mark.parametrize("budget", [300, 1200, 2000, 4000])
def test_intervals_hold_at_thirty_players(budget):
    covered = []
    for seed in range(20):
        game, gamma = closed_form_game(30, seed)
        found = solve(game, budget=budget, seed=seed)
        errors = abs(np.array([found.value, found.position]) - summary_weights(30) @ gamma.T)
        covered.append(errors <= 1.96 * np.array([found.value_se, found.position_se]))
    assert all(0.9 <= share <= 0.99 for share in np.mean(covered, (0, 2)))


@pytest.mark.parametrize(
    "function, options, message",
    [
        (lambda z, place: z.sum(), {}, "one number for each of its 2 rows"),
        (lambda z, place: np.where(z[:, 2], np.inf, 0), {}, "returned inf"),
        (lambda z, place: z.sum(1), {"method": "kernel"}, "method='kernel' is not known"),
        (lambda z, place: z.sum(1), {"method": "mc", "permutations": 4}, "permutations= is for regression"),
        (lambda z, place: z.sum(1), {"budget": 0}, "budget must be at least 1"),
        (lambda z, place: z.sum(1), {"tol": -1}, "tol must be above 0"),
    ],
)
def test_a_bad_game_or_option_is_named(function, options, message):
    with pytest.raises(ValueError, match=message):
        solve(Game(function, 4), **options)
