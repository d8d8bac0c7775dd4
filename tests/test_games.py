"""OrdShap's estimators on games: the definition, the axioms, the budget and the error bars."""

import math
import re
import warnings
from itertools import combinations, permutations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from winordx.ordshap import Game, solve
from winordx.ordshap.exact import exact_calls, literal_gamma, summary_weights
from winordx.paper.ordshap_tables import SHAPES, closed_form_game, network_game, seven_players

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
    for options in [{}, *SAMPLERS, {"placement": True}, {"tol": 1e-9}, {"tol": 1e-9, "method": "mc"}]:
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


@pytest.mark.long
def test_auto_beats_independent_pairs_and_its_intervals_hold():
    table = seven_players(networks=32, repeats=5, budgets=[1024]).groupby("estimator")
    auto, pairs = table.get_group("auto"), table.get_group("independent pairs")
    for name in ("value", "position"):
        assert np.exp(np.log(pairs[f"{name}_error"]).mean() - np.log(auto[f"{name}_error"]).mean()) >= 7
        assert 0.9 <= auto[f"{name}_coverage"].mean() <= 0.99


def errors_and_margins(players, budget, seeds, shape="rising", **options):
    """Each (seeds, 2, players): the error of value and position on games with a closed form, and the 95% margin."""
    errors, margins = [], []
    for seed in seeds:
        game, gamma = closed_form_game(players, seed, shape)
        found = solve(game, budget=budget, seed=seed, **options)
        errors.append(abs(np.array([found.value, found.position]) - summary_weights(players) @ gamma.T))
        margins.append(1.96 * np.array([found.value_se, found.position_se]))
    return np.array(errors), np.array(margins)


@pytest.mark.parametrize("budget", [200, 1200, 2000, 4000])
def test_intervals_hold_at_thirty_players(budget):
    errors, margins = errors_and_margins(30, budget, range(20))
    assert all(0.89 <= share <= 0.99 for share in (errors <= margins).mean((0, 2)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("budget", [600, 1800])
def test_intervals_hold_below_one_round_and_are_not_idle(shape, budget):
    errors, margins = errors_and_margins(60, budget, range(8), shape)
    assert ((errors <= margins).mean((0, 2)) >= 0.9).all()
    assert (np.square(margins / 1.96).mean((0, 2)) < 5**2 * np.square(errors).mean((0, 2))).all()


@pytest.mark.filterwarnings("ignore:method='mc' needs")
def test_at_200_players_auto_is_as_good_as_the_better_of_walks_and_regression():
    auto, walks, regression = (
        np.square(errors_and_margins(200, 2000, range(4), **options)[0]).sum((0, 2))
        for options in ({}, {"method": "mc"}, {"permutations": 2})
    )
    assert (auto < np.minimum(walks, regression)).all()


@pytest.mark.parametrize("units", [range(40), np.arange(40) // 2, np.arange(40)[::-1] // 3])
def test_below_one_round_straight_lines_are_exact_and_an_order_blind_game_has_no_position(units):
    height, slope = np.random.default_rng(0).normal(size=(2, 40))
    middle = max(units) / 2
    lines = solve(Game(lambda z, place: (z * (height + slope * (place - middle))).sum(1), 40, units=units), budget=700)
    assert lines.estimator == "stratified mc"
    assert_allclose([lines.value, lines.position], [height, slope], atol=1e-9)

    blind = solve(Game(lambda z, place: np.tanh(z @ height), 40, units=units), budget=700)
    assert_allclose([*blind.position, blind.order_effect], 0, atol=1e-9)


def test_tol_refines_below_one_round():
    game, gamma = closed_form_game(120, seed=0)
    first = solve(game, tol=0.5)
    refined = solve(game, tol=first.value_se.max() / abs(first.value).max() / 1.5)
    assert refined.estimator == "adaptive mc" and refined.calls > first.calls
    assert np.square(refined.value - gamma.mean(1)).sum() < np.square(first.value - gamma.mean(1)).sum()
    assert (abs(refined.value - gamma.mean(1)) <= 1.96 * refined.value_se).mean() >= 0.9


def motif(present, place):
    """Pays 1 if players 0, 1 and 2 stand side by side, in that order."""
    return present[:, :3].all(1) & (np.diff(place[:, :3]) == 1).all(1)


@pytest.mark.parametrize("options", [{}, {"budget": 500}, {"permutations": 2}, {"method": "ls"}])
def test_a_pattern_that_no_sample_hits_is_not_reported_as_exactly_zero(options):
    true_value = 1 / (20 * 19) / 3
    for seed in range(5):
        found = solve(Game(motif, 20, absent_matter=False), seed=seed, **options)
        assert (found.value_se > 0).all() and (found.position_se > 0).all() and found.order_effect_se > 0
        if not found.value.any():
            assert (true_value <= 1.96 * found.value_se[:3]).all()


def test_a_game_that_never_changed_says_so():
    with pytest.warns(UserWarning, match="No player changed the output"):
        found = solve(Game(lambda z, place: np.ones(len(z)), 20))
    assert not found.value.any() and np.isnan(found.value_se).all()


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("options", [{}, {"budget": 200}, {"budget": 120}, {"method": "ls"}, {"tol": 0.3}])
def test_the_unit_of_the_output_changes_only_the_unit_of_the_result(scale, options):
    function = random_function(10, 0)
    plain = solve(Game(function, 10), placement=True, **options)
    scaled = solve(Game(lambda *rows: scale * function(*rows), 10), placement=True, **options)
    assert scaled.calls == plain.calls
    for name in ("value", "position", "placement", "order_effect"):
        assert_allclose(getattr(scaled, name) / scale, getattr(plain, name), rtol=1e-6)
        assert_allclose(getattr(scaled, f"{name}_se") / scale, getattr(plain, f"{name}_se"), rtol=1e-6)


def shapley_by_joining_orders(function, units):
    """Shapley values with nothing moved, as the mean gain over every order of joining."""
    gains = []
    for joining in permutations(range(len(units))):
        turn = np.argsort(joining)
        present = turn < np.arange(len(units) + 1)[:, None]
        gains.append(np.diff(function(present, np.tile(units, (len(present), 1))))[turn])
    return np.mean(gains, 0)


@pytest.mark.parametrize("units", [[0], [0, 1, 2, 3], [0, 0, 1, 2, 2], [2, 0, 1]])
def test_placement_is_the_unmoved_shapley_value_less_the_value(units):
    function = random_function(len(units), 0)
    found = solve(Game(function, len(units), units=units), placement=True)
    assert_allclose(found.value + found.placement, shapley_by_joining_orders(function, units), atol=1e-9)
    assert_allclose(found.placement.sum(), found.order_effect, atol=1e-9)
    assert not found.placement_se.any()


def test_sampled_placements_find_a_motif_and_change_no_other_number():
    game = Game(motif, 20, absent_matter=False)
    found = solve(game, placement=True)
    assert_allclose(found.placement.sum(), found.order_effect, atol=1e-12)
    true_placement = np.where(np.arange(20) < 3, (1 - 1 / 380) / 3, 0)
    assert (abs(found.placement - true_placement) <= 3 * found.placement_se).all()
    assert found.placement[:3].min() > 0.2
    assert_array_equal(found.value, solve(game).value)


@pytest.mark.parametrize("options", [{}, {"budget": 200}, {"method": "ls"}, {"tol": 0.3, "placement": True}])
@pytest.mark.parametrize("players", [3, 10])
def test_a_game_can_be_solved_again(players, options):
    game = Game(random_function(players, 0), players)
    first, second = solve(game, **options), solve(game, **options)
    assert first.calls == second.calls
    assert_array_equal([first.value, first.position], [second.value, second.position])


def test_too_many_players_are_refused_before_any_call():
    with pytest.raises(ValueError, match=r"50,000 players.*block="):
        solve(Game(lambda z, place: pytest.fail("called"), 50_000))


@pytest.mark.parametrize(
    "function, options, message",
    [
        (lambda z, place: z.sum(), {}, "one number for each of its 2 rows"),
        (lambda z, place: z * place, {}, "one number for each row, but returns 4"),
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
