"""Episodes: the stretches that are found, their measured change, and the truth of their sentences."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit
from zoo import MODELS, D, series

import winordx as wx
from winordx.core.series import as_split
from winordx.paper.winit_tables import planted
from winordx.winit.episodes import ScoredStretch, describe

NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?"


def values_of(function, **options):
    return wx.Predictor(function, output="values", inputs="torch", **options)


def told(line, function=lambda x: x[..., 0], generator="carry", at=None):
    x = np.array(line, float).reshape(1, -1, 1)
    winit = wx.WinIT(values_of(function), generator=generator).fit(x)
    return winit.episodes(winit.attribute(x, at=at, feature_names=["level"]))


@pytest.mark.parametrize("at", [None, -1])
def test_an_episodes_change_is_that_of_removing_it(at):
    model = MODELS["gru"][1]().eval()
    x = series(3, 20).cumsum(1)
    winit = wx.WinIT(model, generator="carry", window=4).fit(x)
    exp = winit.attribute(x, lengths=[20, 12, 20], at=at)
    episodes = winit.episodes(exp)
    assert {episode.series for episode in episodes} == {0, 1, 2}
    assert episodes.to_frame()["change"].tolist() == [episode.change for episode in episodes]

    for episode in episodes:
        both = np.repeat(x[[episode.series], : exp.lengths[episode.series]], 2, 0)
        feature = exp.feature_names.index(episode.feature)
        before = both[0, episode.start - 1, feature] if episode.start else x[..., feature].mean()
        both[1, episode.start : episode.end + 1, feature] = before
        path = -np.diff(model(torch.tensor(both))[..., 0].sigmoid().detach(), axis=0)[0, episode.start :]
        judged = path[: episode.end + 4 - episode.start] if at is None else path[-1:]
        assert_allclose(episode.change, judged[abs(judged).argmax()], atol=1e-5)
        assert episode.delay == np.argmax(path / episode.change >= 0.5)
        assert ("raised" in str(episode)) == (episode.direction == "up") == (episode.change > 0)


@pytest.mark.parametrize("scale", [1e-9, 1])
def test_another_models_explanation_is_refused(scale):
    exp = wx.WinIT(values_of(lambda x: scale * x[..., 0]), generator="carry").attribute(series())
    with pytest.raises(ValueError, match="not of this model"):
        wx.WinIT(values_of(lambda x: scale * x[..., 1]), generator="carry").episodes(exp)


def test_planted_events_are_found_among_larger_ones():
    data = planted(150, seed=7)
    model = wx.Predictor(lambda x: (4 * torch.nn.functional.pad(x[..., 0], (2, 0))[:, :-2] - 6).sigmoid())
    winit = wx.WinIT(model, generator="carry").fit(data.train)
    overlaps = np.zeros(len(data.test))
    for episode in winit.episodes(winit.attribute(data.test), k=1):
        true = set(np.flatnonzero(data.test.truth[episode.series, :, 0]))
        steps = set(range(episode.start, episode.end + 1))
        overlaps[episode.series] = len(true & steps) / len(true | steps) * (episode.feature == "feature 0")
    assert (overlaps >= 0.5).mean() >= 0.9


def test_a_model_that_ignores_its_input_has_no_episodes():
    winit = wx.WinIT(lambda x: (0 * x[..., 0]).sigmoid(), generator="carry")
    with pytest.warns(UserWarning, match="Every score is 0"):
        episodes = winit.episodes(winit.attribute(series()))
    assert repr(episodes) == "No stretch has more than a negligible effect on the prediction."
    assert repr(episodes) in episodes._repr_html_()


def test_for_one_prediction_the_largest_push_comes_first():
    x = np.zeros((1, 12, 1), np.float32)
    x[0, [3, 8], 0] = [2, -1]
    winit = wx.WinIT(values_of(lambda x: x.sum(1), context=12), generator="marginal").fit(0 * x)
    exp = winit.attribute(x, at=-1)
    assert exp.values[0, 3, 0] == 0
    assert [(episode.start, episode.end, episode.change) for episode in winit.episodes(exp)] == [(3, 3, 2), (8, 8, -1)]
    assert "step 3" in repr(exp)
    assert str(winit.episodes(exp)[0]).endswith("at step 3, which raised the prediction at step 11 by 2.0.")


def test_a_group_is_removed_as_a_whole():
    wards = np.zeros((1, 20, 3))
    wards[0, :10, 0] = wards[0, 10:, 2] = 1
    model = values_of(lambda x: x @ x.new_tensor([10, 0, 11]))
    winit = wx.WinIT(model, generator="carry", groups={"ward": [0, 1, 2]})
    exp = winit.attribute(wards, feature_names=["A", "B", "C"])
    (episode,) = episodes = winit.episodes(exp)
    assert (episode.feature, episode.start, episode.end, episode.change) == ("ward", 10, 19, 1)
    assert episode.sentence.startswith("C stayed at 1 (up from 0)") and "the rest of 'ward'" in episode.sentence
    without, shaded = (sum(len(ax.patches) for ax in exp.plot(0, episodes=given).axes) for given in ((), episodes))
    assert shaded > without

    sensors = 0.01 * series(1, 20, 2)
    sensors[0, 10] = 5
    winit = wx.WinIT(values_of(lambda x: x.amax(-1).clamp(0, 1)), generator="carry", groups={"sensors": [0, 1]})
    episode = winit.episodes(winit.attribute(sensors))[0]
    assert (episode.start, episode.end) == (10, 10) and episode.change > 0.95


def test_close_numbers_are_told_apart():
    assert "spiked to 100.4 (from 100.1) at step 10" in str(told([100.1] * 10 + [100.4] + [100.1] * 9)[0])


def test_the_direction_is_that_from_the_value_before():
    line = [11] * 10 + [8] * 23 + [3] * 7 + [6] * 8
    sentences = [episode.sentence for episode in told(line, lambda x: x[:, -1], at=-1) if episode.start == 40]
    assert sentences and all("6 (up from 3)" in sentence or "rose to 6 (from 3)" in sentence for sentence in sentences)


def test_outputs_that_cancel_are_told_one_at_a_time():
    line = [0] * 10 + [5] + [0] * 9
    assert "raised output 0 by up to 5.0" in str(told(line, lambda x: torch.cat([x, -x], 2))[0])
    assert "lowered output 1" in str(told(line[:11], lambda x: torch.cat([0.9 * x, -x], 2), at=-1)[0])
    assert "raised the mean of the outputs by up to 10" in str(told(line, lambda x: torch.cat([x, 3 * x], 2))[0])


def test_a_constant_has_no_beginning():
    x = np.repeat([[[70.0]], [[30.0]]], 100, 1)
    winit = wx.WinIT(values_of(lambda x: x.cumsum(1) / 100), generator="marginal").fit(x)
    episode = winit.episodes(winit.attribute(x, at=-1, feature_names=["age"]))[0]
    assert episode.sentence == "age was 70 throughout, which raised the prediction at step 99 by 20."


def test_a_carried_value_is_not_told_as_measured():
    rows = [(stay, hour, {0: 70.0 + stay, 2: 118.0}.get(hour), 80.0) for stay in range(2) for hour in range(8)]
    table = pd.DataFrame(rows, columns=["id", "t", "MAP", "HR"])
    table.loc[table["t"] > 0, "HR"] = np.nan
    table.loc[table["id"] == 0, "HR"] += 20
    data = wx.datasets.from_frame(table, id="id", time="t", test_fraction=None).train
    winit = wx.WinIT(values_of(lambda x: x[:, -1].sum(1)), generator="carry").fit(data)
    pressure, pulse = winit.episodes(winit.attribute(data[:1], at=-1), k=2)
    assert "MAP rose to 118 (from 70) at time 2 and was not measured again through time 7" in pressure.sentence
    assert "HR was 100 (measured once, at time 0)" in pulse.sentence


@pytest.mark.parametrize(
    ("classes", "target", "subject"),
    [
        (("alive", "dead", "moved"), None, "raised the probability of 'dead'"),
        (("alive", "dead", "moved"), "moved", "lowered the probability of 'moved'"),
        (None, None, "raised the probability of class 1"),
    ],
)
def test_the_class_is_named(classes, target, subject):
    x = np.zeros((2, 6, 1))
    x[0, 3] = 6
    data = replace(as_split(x), classes=classes)
    model = wx.Predictor(lambda x: x.cumsum(1) * torch.tensor([0, 0.5, 0]), output="logits", inputs="torch")
    winit = wx.WinIT(model, generator="marginal", target=target).fit(0 * x)
    assert subject in str(winit.episodes(winit.attribute(data[:1], at=-1))[0])


def test_a_category_is_told_by_its_name_and_stays_text():
    x = np.array([0.0, 0, 0, 2, 2, 1, 0, 0]).reshape(1, -1, 1)
    data = as_split(x, feature_names=["ward"])
    winit = wx.WinIT(values_of(lambda x: (x == 2).to(x)), generator="marginal")
    winit.fit(data, categorical={"ward": ["general", "surgery", "<b>ICU</b>"]})
    episodes = winit.episodes(winit.attribute(data))
    assert episodes[0].sentence.startswith("ward was <b>ICU</b> (after general) from step 3 to step 4")
    assert "&lt;b&gt;ICU" in episodes._repr_html_() and "<b>ICU" not in episodes._repr_html_()


def charted(seed):
    """Walks in whole numbers and in fractions, measured at two thirds of the steps and carried forward between."""
    rng = np.random.default_rng(seed)
    walks = 50 + rng.normal(size=(12, 40, D)).cumsum(1) + 8 * (rng.random((12, 40, D)) < 0.05)
    walks[..., 0] = walks[..., 0].round()
    measured = rng.random(walks.shape) < [1, 0.7, 0.3]
    measured[:, 0] = True
    latest = np.maximum.accumulate(np.arange(40)[:, None] * measured, axis=1)
    x = np.take_along_axis(walks, latest, 1)
    return replace(as_split(x, feature_names=list("abc")), measured=measured)


def shows(text, value):
    """Whether `text` is `value`, rounded to the digits that it has."""
    return abs(float(text) - value) <= 0.5001 * 10.0 ** -len(text.partition(".")[2])


def check_event(event, line, measured, episode):
    steps = [step for step in range(episode.start, episode.end + 1) if measured[step]]
    inside = line[steps]
    before = line[episode.start - 1] if episode.start else inside[0]
    if move := re.match(rf"(rose|fell|spiked|dipped) to ({NUMBER}) \(from ({NUMBER})\)", event):
        verb, new, old = move.groups()
        assert any(shows(new, value) for value in inside) and (shows(old, before) or shows(old, inside[0]))
        if len(inside) > 2:
            assert (inside[-1] > inside[0]) == (verb == "rose")
        low, high = sorted(map(float, (old, new)))
        slack = 0.25 * (high - low) + 0.01 * max(abs(low), abs(high))
        assert low - slack <= inside.min() and inside.max() <= high + slack
        assert (float(new) > float(old)) == (verb in ("rose", "spiked")) and new != old
        if verb in ("spiked", "dipped"):
            following = line[episode.end + 1 :][measured[episode.end + 1 :]][0]
            assert (float(new) - following) / (float(new) - float(old)) > 0.4
    elif stay := re.match(rf"(?:was|stayed at|stayed between) ({NUMBER})(?: and ({NUMBER}))?", event):
        assert shows(stay[1], inside.min()) and shows(stay[2] or stay[1], inside.max())
        if origin := re.search(rf"\((up|down) from ({NUMBER})\)", event):
            assert shows(origin[2], before)
            assert before < inside.min() if origin[1] == "up" else before > inside.max()
    else:
        assert event.startswith("was not measured") and not steps
    assert {int(step) for step in re.findall(r"step (\d+)", event)} <= {episode.start, episode.end, *steps[:1]}
    if 1 < len(steps) <= episode.end - episode.start:
        assert f"in {len(steps)} measurements" in event
    if len(steps) == 1:
        assert f"at step {steps[0]}" in event


@pytest.mark.parametrize("generator", ["carry", "marginal"])
@pytest.mark.parametrize("at", [None, -1])
def test_every_number_and_verb_is_true_of_the_data(generator, at):
    data = charted(seed=0)
    winit = wx.WinIT(values_of(lambda x: (x - 50).sum(2).cumsum(1) / 10), generator=generator).fit(data)
    episodes = winit.episodes(winit.attribute(data, at=at), k=6)
    assert len(episodes) > 25
    for episode in episodes:
        cells = (episode.series, slice(None), data.feature_names.index(episode.feature))
        event, effect = episode.sentence.removeprefix(f"{episode.feature} ").split(", which ")
        check_event(event, data.x[cells], data.measured[cells], episode)
        assert shows(re.search(rf"by (?:up to )?({NUMBER})", effect)[1], abs(episode.change))
        if delay := re.search(r"within (\d+)", effect):
            assert int(delay[1]) == episode.delay


@pytest.mark.parametrize("at", [None, -1])
def test_other_units_change_nothing_but_the_numbers(at):
    data = charted(seed=1)
    network = MODELS["gru"][1]().eval()

    def wording(units, gain):
        rescaled = replace(data, x=(data.x * units).astype(np.float32), raw=None)
        model = values_of(lambda x: gain * network((x / x.new_tensor(units) - 50) / 5))
        winit = wx.WinIT(model, generator="carry", window="auto").fit(rescaled)
        exp = winit.attribute(rescaled[:6], at=at)
        sentences = [(e.series, e.start, e.end, e.delay, re.sub(NUMBER, "#", e.sentence)) for e in winit.episodes(exp)]
        return exp.meta["window"], exp.top(5)[["time", "feature"]].to_numpy().tolist(), sentences

    expected = wording([1, 1, 1], 1)
    assert len(expected[2]) >= 6
    for scale in (1e-12, 1e12):
        assert wording([scale, 1 / scale, 1], scale) == expected


def test_a_series_has_the_same_episodes_whatever_its_neighbours():
    data = charted(seed=2)
    winit = wx.WinIT(values_of(lambda x: (x - 50).sum(2).tanh()), generator="marginal").fit(data)
    among_others = winit.episodes(winit.attribute(data), series=5)
    alone = winit.episodes(winit.attribute(data[5]))
    assert alone and [episode.sentence for episode in alone] == [episode.sentence for episode in among_others]


def test_a_climb_after_a_drop_is_told_as_a_climb():
    for sign, words in [(1, "rose to 6 (from 1)"), (-1, "fell to -6 (from -1)")]:
        line = sign * np.array([0, 0, 9, 1, 2, 3, 4, 5, 6, 0, 0, 0, 0, 0, 0])
        assert any(f"{words} from step 3 to step 8" in episode.sentence for episode in told(line))


@pytest.mark.parametrize("shape", ["spike", "level", "rise", "fall"])
def test_a_swing_is_told_by_its_range(shape):
    data = as_split(np.array([0.0, 20, -20, 20, -20, 0]).reshape(1, -1, 1), feature_names=["shake"])
    assert "between -20 and 20" in describe(data, 0, ScoredStretch(0, 0, 1, 4, shape)).text


@pytest.mark.parametrize(
    ("output", "offset", "gain", "is_told"),
    [
        ("logits", -5, 1e-4, False),
        ("logits", 0.3, 1e-3, False),
        ("logits", -20, 1, False),
        ("logits", -7, 0.3, True),
        ("values", 100, 1e-7, False),
        ("values", 1e5, 1, True),
        ("values", 0, 1e-9, True),
    ],
)
def test_an_effect_too_small_to_show_is_not_told(output, offset, gain, is_told):
    winit = wx.WinIT(wx.Predictor(lambda x: offset + gain * x, output=output, inputs="numpy"), generator="carry")
    assert bool(winit.episodes(winit.attribute(3 * np.eye(12)[5].reshape(1, 12, 1)))) == is_told


def test_a_large_output_does_not_silence_the_explained_one():
    x = np.eye(12, dtype=np.float32)[5].reshape(1, 12, 1)
    winit = wx.WinIT(values_of(lambda x: torch.cat([1e9 + x, x], 2)), generator="carry", target=1)
    assert "raised output 1 by up to 1.0" in str(winit.episodes(winit.attribute(x))[0])


def eventful(rng):
    """Noise with steps, ramps, spikes and swings in it, measured at some of the steps."""
    x = rng.normal(0, rng.choice([0.01, 0.3]), (4, 30, D))
    for line in [x[row, :, feature] for row in range(4) for feature in range(D)]:
        for start in rng.integers(0, 22, 3):
            length = rng.integers(1, 9)
            shapes = [np.ones(length), np.linspace(0.1, 1, length), (-1.0) ** np.arange(length)]
            line[start : start + length] += rng.normal(0, 3) * shapes[rng.integers(3)]
    measured = rng.random(x.shape) < [1, 0.8, 0.4]
    measured[:, 0] = True
    latest = np.maximum.accumulate(np.arange(30)[:, None] * measured, axis=1)
    return replace(as_split(np.take_along_axis(x, latest, 1), feature_names=list("abc")), measured=measured)


@pytest.mark.parametrize("seed", range(24))
def test_sentences_are_true_of_random_models_and_data(seed):
    rng = np.random.default_rng(seed)
    data = eventful(rng)
    weights = rng.normal(size=D) * 10 ** rng.uniform(-3, 0, D)
    memory = np.tril(rng.uniform(0, 1) ** np.abs(np.arange(30)[:, None] - np.arange(30)))
    offset = rng.normal(0, 2)
    output = ["probs", "values"][seed % 2]
    at = [None, -1, 20][seed % 3]

    def model(x):
        level = offset + (x @ weights) @ memory[: x.shape[1], : x.shape[1]].T
        return expit(level) if output == "probs" else level

    winit = wx.WinIT(wx.Predictor(model, output=output, inputs="numpy"), generator="marginal", window=4).fit(data)
    for episode in winit.episodes(winit.attribute(data, at=at), k=6):
        feature = data.feature_names.index(episode.feature)
        cells = (episode.series, slice(None), feature)
        event, effect = episode.sentence.removeprefix(f"{episode.feature} ").split(", which ")
        check_event(event, data.x[cells], data.measured[cells], episode)

        both = data.x[[episode.series] * 2]
        both[1, episode.start : episode.end + 1, feature] = data.x[..., feature].mean()
        real, without = model(both)
        steps = np.arange(episode.start, min(episode.end + 4, 30)) if at is None else np.array([at])
        step = steps[abs(real - without)[steps].argmax()]
        change = real[step] - without[step]
        assert effect.startswith("raised" if change > 0 else "lowered")
        assert_allclose(float(re.search(rf"by (?:up to )?({NUMBER})", effect)[1]), abs(change), rtol=0.051)
        if output == "probs":
            assert f"{real[step]:.4f}" != f"{without[step]:.4f}"
        if timing := re.search(r"mostly (?:within (\d+)|at once)", effect):
            by_then = episode.start + int(timing[1] or 0)
            assert (real - without)[by_then] / change > 0.499
            assert data.measured[cells][episode.start]
