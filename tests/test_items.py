"""Lists of items: the scores against their definitions, and what is asked of a function that costs money."""

import csv
import math
import threading
from collections import Counter
from dataclasses import dataclass
from itertools import combinations, permutations

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import winordx as wx
from winordx.ordshap import Game, explain_items
from winordx.ordshap.exact import literal_gamma

for_items = wx.Contributions.for_items
both = pytest.mark.parametrize("explain", [for_items, explain_items])


def worth(numbers):
    """Depends on who is there, on their order and on the length of the list."""
    return math.sin(sum(number * (place + 1) for place, number in enumerate(numbers)) / 7) + 0.3 * sum(numbers)


class Paid:
    """A function of lists that records them. It raises at the list after `limit`, even in the middle of a call."""

    def __init__(self, limit=math.inf, noise=0.0, seed=0, read=int):
        self.asked, self.limit, self.noise, self.read = [], limit, noise, read
        self.rng = np.random.default_rng(seed)

    def __call__(self, lists):
        answers = []
        for one in lists:
            if len(self.asked) >= self.limit:
                raise ConnectionError("rate limit")
            self.asked.append(tuple(map(self.read, one)))
            answers.append(worth(self.asked[-1]) + self.noise * self.rng.normal())
        return answers

    @property
    def repeats(self):
        return len(self.asked) - len(set(self.asked))


def scores_and_errors(result):
    if isinstance(result, wx.OrderExplanation):
        return np.r_[result.value[0], result.position[0]], np.r_[result.value_se[0], result.position_se[0]]
    return result.by_player()["contribution"].to_numpy(), result.by_player()["se"].to_numpy()


def difference(items, players):
    """The Shapley value of one player, or the interaction index of two, from the definition."""
    others = [place for place in range(len(items)) if place not in players]
    total = 0
    for size in range(len(others) + 1):
        for coalition in combinations(others, size):
            for joined in (part for count in range(len(players) + 1) for part in combinations(players, count)):
                output = worth([items[place] for place in sorted(coalition + joined)])
                total += (-1) ** (len(players) - len(joined)) * output / math.comb(len(others), size)
    return total / (len(others) + 1)


@pytest.mark.parametrize("items", [[3], [2, 5], [4, 1, 3, 2, 6], [2, 1, 2, 2]])
def test_contributions_equal_the_definition(items):
    function = Paid()
    why = for_items(function, items, labels=range(len(items)), interactions=5)
    scores, errors = scores_and_errors(why)
    assert_allclose(scores, [difference(items, (place,)) for place in range(len(items))], atol=1e-12)
    assert (why.base[0], why.output[0]) == (worth([]), worth(items)) and not errors.any()
    for a, b, effect, _ in why.interactions(0).itertuples(index=False):
        assert_allclose(effect, difference(items, (int(a), int(b))), atol=1e-12)
    sublists = {part for size in range(len(items) + 1) for part in combinations(items, size)}
    assert set(function.asked) == sublists and function.repeats <= 8 and why.calls[0] == len(function.asked)
    assert why.reference[0] == "deleted" and "with every item deleted" in why.sentence(0)


@pytest.mark.parametrize("items", [[3], [2, 5], [4, 1, 3, 2], [2, 1, 2, 2]])
def test_ordshap_equals_the_definition(items):
    def game(present, place):
        return [worth([items[i] for i in where.argsort() if here[i]]) for here, where in zip(present, place)]

    count = len(items)
    function = Paid()
    order = explain_items(function, items, labels=range(count), moves=True, interactions=4, placement=True)
    assert_allclose(order.gamma[0], literal_gamma(Game(game, count)), atol=1e-12)
    assert_allclose(order.value[0] + order.placement[0], [difference(items, (i,)) for i in range(count)], atol=1e-12)
    assert not order.value_se.any() and function.repeats <= 8 and order.calls[0] == len(function.asked)
    for i, place in np.ndindex(count, count):
        others = items[:i] + items[i + 1 :]
        assert order.moves[0, i, place] == worth([*others[:place], items[i], *others[place:]])

    def adjacent(a, b):
        orders = [each for each in permutations(range(count)) if each.index(b) - each.index(a) == 1]
        return np.mean([worth([items[i] for i in each]) for each in orders])

    assert len(order.interactions(0)) == math.comb(count, 2)
    for a, b, effect, _ in order.interactions(0).itertuples(index=False):
        assert_allclose(effect, adjacent(int(a), int(b)) - adjacent(int(b), int(a)), atol=1e-12)


@pytest.mark.parametrize("explain, lists", [(for_items, 32), (explain_items, 326)])
def test_a_budget_that_pays_for_every_list_gives_the_exact_answer(explain, lists):
    function = Paid()
    result = explain(function, [4, 1, 3, 2, 6], budget=lists)
    assert len(function.asked) == lists and result.meta["estimator"] == "exact"
    assert result.meta["noise"] is None and result.meta["budget"] == lists
    with pytest.raises(ValueError, match=f"needs {lists} calls"):
        explain(Paid(limit=0), [4, 1, 3, 2, 6], budget=lists - 1, method="exact")


@dataclass
class Record:
    number: int
    tags: list


@both
@pytest.mark.parametrize(
    "make, read",
    [
        (lambda number: {"n": np.array([number, 0]), "tags": ["a"]}, lambda item: item["n"][0]),
        (lambda number: [number], lambda item: item[0]),
        (lambda number: np.full(3, number), lambda item: item[0]),
        (lambda number: torch.full((2,), number), lambda item: int(item[0])),
        (lambda number: pd.DataFrame({"n": [number, 0], "s": "x"}), lambda item: item["n"][0]),
        (lambda number: Record(number, []), lambda item: item.number),
    ],
    ids=["dict", "list", "array", "tensor", "table", "dataclass"],
)
def test_equal_items_that_cannot_be_hashed_are_known_again(explain, make, read, tmp_path):
    plain, function, again = Paid(), Paid(read=read), Paid(read=read)
    expected = explain(plain, [2, 1, 2])
    found = explain(function, [make(number) for number in (2, 1, 2)], out=tmp_path)
    assert function.asked == plain.asked
    assert_array_equal(scores_and_errors(found), scores_and_errors(expected))
    explain(again, [make(number) for number in (2, 1, 2)], out=tmp_path)
    assert not again.asked
    with pytest.raises(ValueError, match="answers for other items"):
        explain(again, [make(number) for number in (3, 1, 3)], out=tmp_path)


def test_items_that_only_look_alike_stay_apart():
    items = [object(), object(), 1, True, 1.0, None]
    why = for_items(
        lambda lists: [sum(i * any(x is item for x in one) for i, item in enumerate(items)) for one in lists], items
    )
    assert_allclose(scores_and_errors(why)[0], range(6), atol=1e-12)


@pytest.mark.filterwarnings("ignore:tol=.* was not reached")
@pytest.mark.parametrize("seed", range(24))
def test_the_budget_is_never_passed(seed):
    rng = np.random.default_rng(seed)
    explain = [for_items, explain_items][seed % 2]
    items = rng.integers(1, 9, rng.integers(2, 14)).tolist()
    options = {"budget": int(np.exp(rng.uniform(2, 6))), "interactions": rng.choice([None, 3])}
    options |= {"tol": 1e-3} if seed % 3 == 0 else {}
    options |= {"moves": seed % 4 == 1, "placement": seed % 5 == 0} if seed % 2 else {}
    function = Paid(noise=0.1 * (seed % 8 < 2))
    while True:
        try:
            result = explain(function, items, **options)
            break
        except ValueError as error:
            assert "too small" in str(error) and not function.asked
            options["budget"] = options["budget"] * 9 // 8 + 1
    assert result.calls[0] == len(function.asked) <= options["budget"]
    assert function.repeats <= (32 if function.noise else 8)


@both
@pytest.mark.parametrize("count, budget", [(4, None), (12, 150)])
def test_a_second_try_pays_only_for_what_is_missing(explain, count, budget, tmp_path):
    items = list(range(1, count + 1))
    whole, first, second, third = Paid(), Paid(limit=13), Paid(), Paid()
    expected = explain(whole, items, budget=budget)
    with pytest.raises(ConnectionError, match="rate limit"):
        explain(first, items, budget=budget, out=tmp_path)
    with (tmp_path / "answers.jsonl").open("a") as file:
        file.write("\n[[1, 2], 0.")  # as a crash would leave it
    found = explain(lambda lists: second(lists), items, budget=budget, out=tmp_path)
    assert Counter(first.asked + second.asked) == Counter(whole.asked)
    for result in (found, wx.load(tmp_path), explain(third, items, budget=budget, out=tmp_path)):
        assert_array_equal(scores_and_errors(result), scores_and_errors(expected))
        assert result.calls == expected.calls
    assert len(third.asked) == 2  # other code, in a finished folder, is checked

    with pytest.raises(ValueError, match="answers of another function"):
        explain(lambda lists: [len(one) for one in lists], items, budget=budget, out=tmp_path)
    with pytest.raises(ValueError, match="answers for other items"):
        explain(Paid(), items[::-1], budget=budget, out=tmp_path)


def test_a_finished_folder_knows_its_function_from_one_with_another_setting(tmp_path):
    asked, weight = [], 1

    def function(lists):
        asked.extend(lists)
        return [weight * sum(one) for one in lists]

    for expected in (8 + 8, 0, 0):
        asked.clear()
        assert_allclose(scores_and_errors(for_items(function, [1, 2, 3], out=tmp_path))[0], [1, 2, 3])
        assert len(asked) == expected
    weight = 2
    with pytest.raises(ValueError, match="answers of another function"):
        for_items(function, [1, 2, 3], out=tmp_path)


def test_the_good_answers_of_a_call_with_a_bad_one_are_kept(tmp_path):
    with pytest.raises(ValueError, match=r"returned nan for \['2'\]"):
        for_items(
            lambda lists: [np.nan if one == [2] else worth(one) for one in lists],
            [1, 2, 3],
            out=tmp_path,
            batch_size=99,
            budget=8,
        )
    function = Paid()
    for_items(function, [1, 2, 3], out=tmp_path, budget=8)
    assert function.asked == [(2,)]


@pytest.mark.parametrize("explain, count, runs", [(for_items, 5, 12), (explain_items, 3, 12)])
def test_errors_cover_the_noise_of_a_function(explain, count, runs):
    items = list(range(1, count + 1))
    truth = scores_and_errors(explain(Paid(), items))[0]
    results = [explain(Paid(noise=0.5, seed=seed), items, seed=seed, interactions=2) for seed in range(runs)]
    scores, errors = np.array([scores_and_errors(result) for result in results]).swapaxes(0, 1)
    assert np.mean(np.abs(scores - truth) < 2 * errors) >= 0.88
    assert 0.6 < np.sqrt(np.mean(errors**2) / np.mean((scores - truth) ** 2)) < 1.6
    assert_allclose(np.mean([result.meta["noise"] for result in results]), 0.5, rtol=0.15)
    assert (results[0].interactions(0)["se"] > 0.1).all()


def test_the_noise_in_an_exact_contribution_is_that_of_its_weights():
    why = for_items(Paid(noise=0.5), [1, 2, 3, 4])
    squares = 2 * sum(1 / (16 * math.comb(3, size)) for size in range(4))
    assert_allclose(scores_and_errors(why)[1], why.meta["noise"] * np.sqrt(squares), rtol=0.35)
    assert_allclose(why.total_se, why.meta["noise"] * np.sqrt(2), rtol=0.35)


@both
def test_the_function_runs_as_its_caller_would_run_it(explain):
    def trains(lists):
        weight = torch.ones((), requires_grad=True)
        slopes = [torch.autograd.grad(weight * sum(one), weight)[0] for one in lists]
        for one in lists:
            one.clear()
        return torch.stack(slopes)

    assert_allclose(scores_and_errors(explain(trains, np.array([1.0, 2.0]).tolist()))[0][:2], [1, 2])


@both
def test_labels_stay_text_and_results_load(explain, tmp_path):
    labels = ["=cmd()", "<script>x</script>", r"$\broken{$"]
    result = explain(Paid(), [1, 2, 3], labels=labels, interactions=3)
    result.save(tmp_path / "items.wx")
    loaded = wx.load(tmp_path / "items.wx")
    pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
    pd.testing.assert_frame_equal(loaded.interactions(0), result.interactions(0))
    assert set(loaded.summary()["feature"]) == set(labels)
    loaded.to_csv(tmp_path / "items.csv")
    cells = {cell for row in csv.reader((tmp_path / "items.csv").read_text("utf-8-sig").splitlines()) for cell in row}
    assert "'=cmd()" in cells and "=cmd()" not in cells
    assert "&lt;script&gt;" in loaded._repr_html_() and "<script>" not in loaded._repr_html_()
    loaded.plot(0).savefig(tmp_path / "items.png", dpi=20)


@both
@pytest.mark.parametrize(
    "items, options, message",
    [
        ([], {}, "items is empty"),
        ("abc", {}, "items must be a list"),
        ({1, 2}, {}, "items must be a list"),
        ([1, 2], {"labels": ["one"]}, "each of the 2 items, got 1"),
        ([1, 2], {"labels": "ab"}, "labels must be a list"),
        ([1, 2], {"method": "gradients"}, "gradients"),
        ([1, 2], {"batch_size": 0}, "batch_size"),
        ([1, 2], {"budget": 3}, "budget=3 is too small"),
        (list(range(50)), {"method": "exact"}, "far too many"),
        ([threading.Lock()], {"out": "folder"}, "cannot be looked into"),
    ],
)
def test_bad_input_is_refused_before_any_call(explain, items, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, TypeError), match=message):
        explain(Paid(limit=0), items, **options)


@both
@pytest.mark.parametrize(
    "function, message",
    [(len, "one number for each"), (lambda lists: ["yes"] * len(lists), "real numbers"), (None, "must be callable")],
)
def test_a_function_of_another_form_is_refused(explain, function, message):
    with pytest.raises((ValueError, TypeError), match=message):
        explain(function, [1, 2])
