"""What a result of Contributions says is true of the model and the data, for random models, data and settings."""

import html
import re
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit, logsumexp, softmax

import winordx as wx
from winordx.core.series import Split

NAMES = ["pulse", "load", "ward"]
WARDS = ["north", "south", "east"]
SEEDS = range(60)
NUMBER = r"[-+]?[\d,]*\.?\d+(?:e[-+]?\d+)?"


@dataclass
class Case:
    why: object
    x: np.ndarray
    extras: dict
    explained: object  # (series, its x, its extras) -> the explained number, by a plain call
    reference: object  # series -> the x and extras of its base, or None for training series
    lengths: np.ndarray


def random_model(rng, outputs, size):
    """Causal, with interactions. `size` is that of its outputs."""
    mix, head = torch.tensor(rng.normal(size=(5, 4))), torch.tensor(rng.normal(size=(4, outputs)))
    of_ward, decay = torch.tensor(rng.normal(size=(3, 4))), rng.uniform(0.5, 1)
    mix[1] *= rng.integers(2)  # some never read the load

    def model(x, age=None, mask=None, dose=None):
        x = torch.as_tensor(x).double()
        zeros = 0 * x[..., :1]
        further = [
            zeros if age is None else zeros + torch.as_tensor(age)[:, None, None],
            zeros if mask is None else torch.as_tensor(mask)[..., :1],
            zeros if dose is None else torch.as_tensor(dose)[..., None],
        ]
        drive = torch.cat([x[..., :2], *further], 2) @ mix + of_ward[x[..., 2].long()]
        weights = decay ** torch.arange(x.shape[1] - 1.0, -1, -1, dtype=torch.float64)
        return size * (0.4 * (drive * weights[:, None]).sum(1)).tanh() @ head

    return model


@cache
def case(seed):
    rng = np.random.default_rng(seed)
    steps = int(rng.choice([2, 4, 7, 12]))
    x = rng.normal(size=(23, steps, 3)) + np.array([rng.choice([0, 2]), 0, 0])
    x[..., 2] = rng.integers(3, size=(23, steps))
    offered = {"age": rng.normal(size=23), "mask": np.ones_like(x), "dose": rng.normal(size=(23, steps))}
    extras = {name: values for name, values in offered.items() if rng.random() < 0.35}
    lengths = np.where(rng.random(23) < 0.3, max(2, steps - 2), steps)

    def marked(rows):
        mark = {"age": np.asarray, "mask": lambda values: wx.PerStep(values, removed=0), "dose": wx.PerStep}
        return {name: mark[name](values[rows]) for name, values in extras.items()}

    output, count = [("values", 1), ("values", 3), ("logits", 1), ("logits", 4), ("multilabel", 3)][seed % 5]
    size = rng.choice([1e-9, 1, 5e4]) if output == "values" else rng.choice([1e-3, 1, 6])
    model = random_model(rng, count, size)
    settings = {"method": str(rng.choice(["auto", "mc"])), "budget": rng.choice([None, 400]), "seed": seed}
    settings["scale"] = "auto" if output == "values" else str(rng.choice(["auto", "auto", "output"]))
    settings["versus"] = 0 if count == 4 and rng.random() < 0.4 else None
    settings["baseline"] = [np.array([0.5, -1, 2]), "mean", "samples", None][rng.integers(4)]
    options = [
        {},
        {"block": 3},
        {"players": ["even", "odd"] * (steps // 2) + ["last"] * (steps % 2)},
        {"players": np.tile(["vitals", "vitals", "place"], (steps, 1))},
        {"since": 0},
        {"since": 0, "block": 2},
        {"against": x[3:6]},
    ][seed % 7]
    if not options.keys() & {"players"} and rng.random() < 0.2:
        settings["groups"] = {"vitals": ["pulse", "load"], "place": ["ward"]}

    predictor = wx.Predictor(model, output=output, inputs="torch", per_step=False)
    explainer = wx.Contributions(predictor, **settings)
    train = Split(x[3:], lengths=lengths[3:], feature_names=tuple(NAMES), ids=np.arange(20))
    explainer.fit(train, extras=marked(slice(3, None)), categorical={"ward": WARDS})
    given = {"lengths": lengths[:3], "extras": marked(slice(3)), "feature_names": NAMES, "progress": False, **options}
    if (output, count) == ("values", 3):
        why = explainer.attribute_outputs(x[:3], **given).of(int(rng.integers(3)))
    else:
        why = explainer.attribute(x[:3], **given)

    def explained(series, one, its_extras):
        length = lengths[series]
        cut = {name: (values if name == "age" else values[:length])[None] for name, values in its_extras.items()}
        raw, target, versus = model(one[None, :length], **cut)[0].numpy(), why.target[series], settings["versus"]
        if output == "values":
            return raw[target]
        if count != 4:
            own = raw[0 if count == 1 else target]
            return own if settings["scale"] == "auto" else expit(own)
        if settings["scale"] == "output":
            return softmax(raw)[target] - (0 if versus is None else softmax(raw)[versus])
        return raw[target] - (logsumexp(np.delete(raw, target)) if versus is None else raw[versus])

    def reference(series):
        kind = why.reference[series]
        if kind == "samples" or extras:
            return None
        real = np.concatenate([one[:length] for one, length in zip(x[3:], lengths[3:])])
        usual = [*real[:, :2].mean(0), np.bincount(real[:, 2].astype(int)).argmax()]
        sources = {"given": settings["baseline"], "mean": usual, "carried": x[series, 0], "against": x[3 + series]}
        return np.broadcast_to(sources[kind], x[0].shape).copy()

    return Case(why, x, extras, explained, reference, lengths)


def rounds_to(text, value):
    """Whether `value` lies within half a unit of the last digit of `text`, or of its third."""
    shown = float(text.replace(",", ""))
    digits, _, exponent = text.partition("e")
    unit = 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
    return abs(shown - value) <= 0.5001 * min(unit, max(0.01 * abs(shown), 1e-300)) or shown == value


def says(text, value):
    """Whether `text`, a number, a percentage or odds, is true of `value`."""
    if text in ("under 0.1%", "over 99.9%"):
        return value < 0.001 if text.startswith("under") else value > 0.999
    if text.endswith("%"):
        return abs(float(text[:-1]) - 100 * value) <= (0.0501 if "." in text else 0.501)
    if " to " in text:
        ratio, value = (text.removesuffix(" to 1"), value) if value >= 1 else (text.removeprefix("1 to "), 1 / value)
        return value > 1e6 if ratio == "over a million" else rounds_to(ratio, value)
    return rounds_to(text, value)


def inputs_and_scores(found, series, name):
    """The real values, scores and errors of a feature, a group, a label or an extra, along their places."""
    why, length = found.why, found.lengths[series]
    if name in found.extras:
        values = np.atleast_1d(found.extras[name][series])[:length]
        return values, np.atleast_1d(why.extras[name][series])[:length]
    if why.labels is not None:
        table = why.by_player()
        return None, table[(table["series"] == series) & (table["player"] == name)]["contribution"].to_numpy()
    feature = "ward" if name == "place" else name
    values = found.x[series, :length, NAMES.index(feature)] if feature in NAMES else None
    return values, why.signed[series, :length, why.names.index(name)]


MENTION = re.compile(
    rf"(?P<name>pulse|load|ward|vitals|place|age|dose|even|odd|last)\b"
    rf"(?: = (?P<value>{NUMBER}|\w+)| between (?P<low>{NUMBER}) and (?P<high>{NUMBER}))?"
    rf"(?: \((?P<mean>mean of )?steps? (?P<start>\d+)(?: to (?P<end>\d+))?\))?"
)


def checked_mentions(found, series, text):
    """The contribution of each stretch that `text` names, once all that it says of them is seen to be true."""
    contributions = []
    for mention in MENTION.finditer(text):
        values, scores = inputs_and_scores(found, series, mention["name"])
        start = int(mention["start"] or 0)
        places = slice(start, int(mention["end"] or start) + 1)
        assert places.stop <= len(scores)
        if mention["value"] in WARDS:
            assert (values[places] == WARDS.index(mention["value"])).all()
        elif mention["value"]:
            assert mention["name"] not in ("ward", "place")
            assert all(
                rounds_to(mention["value"], v) for v in ([values[places].mean()] if mention["mean"] else values[places])
            )
        elif mention["low"]:
            assert rounds_to(mention["low"], values[places].min()) and rounds_to(mention["high"], values[places].max())
        contributions.append(scores[places].sum())
    assert not MENTION.sub("", text).replace("and", "").strip(" ,"), text
    return np.array(contributions)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_ends_are_the_models_own_and_every_table_leads_from_one_to_the_other(seed):
    found = case(seed)
    why = found.why
    close = {"rtol": 1e-6, "atol": 1e-6 * np.abs([why.output, why.base]).max()}
    change = why.output - why.base
    assert np.isfinite(why.signed).all()
    players, cells = why.by_player(), why.to_frame()
    assert_allclose(players.groupby("series")["contribution"].sum(), change, **close)
    assert_allclose(cells.groupby("series")["signed"].sum(), change, **close)
    if "player" in cells:
        shares = cells.groupby(["series", "player"])["signed"].sum()
        assert_allclose(shares, players.set_index(["series", "player"])["contribution"][shares.index], **close)

    for series in range(3):
        real_extras = {name: values[series] for name, values in found.extras.items()}
        assert_allclose(why.output[series], found.explained(series, found.x[series], real_extras), **close)
        if (reference := found.reference(series)) is not None:
            assert_allclose(why.base[series], found.explained(series, reference, {}), **close)

        scores = players[players["series"] == series]["contribution"]
        assert_allclose(why.top(3, series=series)["score"], scores.abs().nlargest(3), **close)
        stretches = why.stretches(series, rows=3)
        assert_allclose(stretches["contribution"].sum(), change[series], **close)
        for row in stretches[:-1].fillna({"from": 0, "to": 0}).to_dict("records"):
            _, scores = inputs_and_scores(found, series, row["feature"])
            assert_allclose(row["contribution"], scores[row["from"] : row["to"] + 1].sum(), **close)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_a_waterfalls_bars_are_what_their_labels_say_and_lead_to_the_output(seed):
    found = case(seed)
    why = found.why
    (ax,) = why.waterfall(1, rows=4).axes
    starts, widths = np.array([(bar.get_x(), bar.get_width()) for bar in ax.patches]).reshape(-1, 2).T
    atol = 1e-6 * max(abs(why.output[1]), abs(why.base[1]))
    assert_allclose([*starts, why.output[1]], [why.base[1], *(starts + widths)], atol=atol)
    labels = [label.get_text() for label in ax.get_yticklabels()][-len(widths) - 1 : -1]
    for label, width, written in zip(labels, widths, ax.texts):
        assert rounds_to(written.get_text(), width)
        if label != "all else":
            assert_allclose(checked_mentions(found, 1, label), width, atol=atol)


def check_sentence(found, series, sentence):
    why = found.why
    first, *others = re.split(r"\. (?=[A-Z])", sentence.removesuffix("."))
    level = rf"under 0\.1%|over 99\.9%|(?:{NUMBER}|over a million)(?: to (?:{NUMBER}|over a million)|%)?"
    subject, *levels = re.match(rf"The model puts (.*) at ({level}), compared with ({level}) ", first).groups()
    assert str(why.output_names[series]) in subject
    assert ("class 0" in subject.replace(str(why.output_names[series]), "", 1)) == (why.meta["versus"] is not None)
    convert = float if why.meta["scale"] != "log-odds" else np.exp if "the odds" in subject else expit
    assert says(levels[0], convert(why.output[series])) and says(levels[1], convert(why.base[series]))

    every_stretch = why.stretches(series, rows=1000)["contribution"][:-1].to_numpy()
    players = why.by_player().query("series == @series")
    visible = {"log-odds": 0.01, "probability": 0.001}.get(why.meta["scale"], 1e-6 * abs(why.output[series]))
    named = []
    for part in others:
        if told := re.match(r"It is (raised|lowered) (most )?by (.*)", part):
            sign = 1 if told[1] == "raised" else -1
            pushes = sign * checked_mentions(found, series, told[3])
            assert len(pushes) and (pushes >= visible).all()
            if told[2]:
                assert_allclose(pushes, np.sort(sign * every_stretch)[::-1][: len(pushes)], rtol=1e-6)
            named += list(pushes)
        elif told := re.match(r"These make up (.*%) of all the pushes(.*)", part):
            assert says(told[1], sum(named) / players["contribution"].abs().sum())
            if "smaller" in told[2]:
                assert_allclose(np.sort(named), np.sort(np.abs(every_stretch))[-len(named) :], rtol=1e-6)
        elif part == "No input moves it":
            assert not players["contribution"].any()
        elif part == "No single input moves it enough to show":
            assert (players["contribution"].abs() < visible).all()
        else:
            assert part == "None of its largest parts stands clear of the sampling error"
            assert players["se"].any()
    assert others


@pytest.mark.parametrize("seed", SEEDS)
def test_every_number_and_verb_of_a_sentence_and_a_repr_is_true(seed):
    found = case(seed)
    why = found.why
    for series in range(3):
        check_sentence(found, series, why.sentence(series))

    _, size, ends, *largest = repr(why).splitlines()
    assert f"3 series × {found.x.shape[1]} steps × {len(why.names)}" in size
    output, base = re.search(rf": ({NUMBER}), compared with ({NUMBER}) ", ends).groups()
    assert rounds_to(output, why.output[0]) and rounds_to(base, why.base[0])
    for line in largest:
        number, what = re.fullmatch(rf"  largest: ({NUMBER}) for (.*)", line).groups()
        (contribution,) = checked_mentions(found, 0, what)
        assert rounds_to(number, contribution) and what in why.sentence(0)
        assert_allclose(contribution, why.stretches(0)["contribution"][0])


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_a_summary_has_the_means_of_each_explained_class(seed):
    why = case(seed).why
    cells = why.to_frame()
    cells["feature"] = cells["feature"].astype(str)
    totals = cells.groupby(["series", "feature"], as_index=False)[["score", "signed"]].sum()
    totals["target"] = why.output_names[totals["series"]]
    summary = why.summary()
    keys = ["target", "feature"] if len(set(why.output_names)) > 1 else ["feature"]
    means = totals.groupby(keys)[["score", "signed"]].mean()
    assert_allclose(summary.set_index(keys).loc[means.index, ["size", "direction"]], means, rtol=1e-6)


def with_scores(scores, errors):
    """A result with one step, whose features have these scores and errors."""
    x = np.array(scores, float)[None, None]
    total = wx.Predictor(lambda x: x.sum((1, 2)), output="values")
    why = wx.Contributions(total, baseline=0.0).attribute(x, feature_names=list("abcdefghijklmnop"[: len(scores)]))
    return replace(why, se=np.array(errors, float)[None, None])


def test_an_effect_within_its_noise_is_not_narrated():
    why = with_scores([5, 3, -2], [4, 0.1, 1.5])
    assert why.sentence().split(". ")[1] == "It is raised by b = 3 (step 0)"
    assert "largest" not in repr(why)
    assert "stands clear of the sampling error" in with_scores([5, 3], [4, 2]).sentence()


def test_the_rest_are_called_smaller_only_if_they_are():
    assert "smaller" not in with_scores([3, 3, 3, 3, -2] + [1.9] * 6, [0] * 11).sentence()
    assert "smaller" not in with_scores([3, 9, 9], [0, 8, 8]).sentence()
    assert "smaller" in with_scores([3, 3, 3] + [2] * 6, [0] * 9).sentence()


def test_ends_that_differ_are_shown_to_differ():
    level = wx.Predictor(lambda x: 1000 + x.sum((1, 2)), output="values")
    why = wx.Contributions(level, baseline=0.0).attribute(np.full((1, 2, 1), 0.1))
    assert "1,000.2, compared with 1,000 " in why.sentence()
    assert "1,000.2, compared with 1,000 " in repr(why)


def test_a_regression_is_called_by_its_label(tmp_path):
    df = pd.DataFrame({"id": np.arange(20) // 2, "hour": np.arange(20) % 2, "heat": np.arange(20.0)})
    data = wx.datasets.from_frame(df.assign(wear=df["id"] / 3), id="id", time="hour", label="wear")
    total = wx.Predictor(lambda x: x.sum((1, 2)), output="values")
    wx.Contributions(total).fit(data.train).attribute(data.test).save(tmp_path / "why.wx")
    assert wx.load(tmp_path / "why.wx").sentence().startswith("The model puts wear at ")
    flagged = wx.datasets.from_frame(df.assign(failed=df["id"] % 2), id="id", time="hour", label="failed")
    assert "puts the output at" in wx.Contributions(total).fit(flagged.train).attribute(flagged.test).sentence()


@pytest.mark.parametrize(("output", "count"), [("values", 1), ("logits", 4)])
def test_a_report_says_what_the_model_and_its_results_hold(output, count):
    rng = np.random.default_rng(count)
    x = rng.normal(size=(14, 4, 3))
    x[..., 2] = rng.integers(3, size=(14, 4))
    age = rng.normal(size=14)
    model = random_model(rng, count, 1)
    winit = wx.WinIT(wx.Predictor(model, output=output, inputs="torch", per_step=False), generator="carry")
    extras = {"extras": {"age": age[:2]}, "background_extras": {"age": age[2:]}}
    report = wx.explain(winit, x[:2], background=x[2:], feature_names=NAMES, categorical={"ward": WARDS}, **extras)
    found = Case(report.contributions, x, {"age": age}, None, None, np.full(14, 4))
    raw = model(x[:2], age[:2]).numpy()
    predicted = raw[:, 0] if output == "values" else softmax(raw, 1).max(1)

    page = html.unescape(report._repr_html_())
    for series, section in enumerate(page.split("<h2>Series ")[1:]):
        sentence = re.search(r'<p class="answer">(.*)</p>', section)[1]
        check_sentence(found, series, sentence)
        assert sentence in repr(report)
        name, level = re.search(rf"The predicted \w+ of (.*) is ({NUMBER})\.\n", section).groups()
        assert rounds_to(level, predicted[series])
        assert name == ("the output" if output == "values" else f"class {raw[series].argmax()}")

        rows = re.findall(r"<tr>(.*?)</tr>", section.partition("</table>")[0], re.DOTALL)[1:]
        pushes = []
        for feature, when, value, push in (re.findall(r"<td[^>]*>(.*?)</td>", row) for row in rows):
            cell = series, int(when.removeprefix("step ")), NAMES.index(feature)
            assert value == WARDS[int(x[cell])] if feature == "ward" else rounds_to(value, x[cell])
            assert rounds_to(push, report.winit.signed[cell])
            pushes.append(abs(report.winit.signed[cell]))
        assert_allclose(pushes, np.trim_zeros(np.sort(np.abs(report.winit.signed[series]), None)[::-1][:5]))
