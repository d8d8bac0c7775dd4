"""The explained output is the model's own for the user's row, and what is known of the data reaches every method."""

from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import winordx as wx
from winordx import PerStep, Predictor
from winordx.calling.binding import bind, check_unmarked, inputs_for, with_lengths_placed
from winordx.calling.predictor import Caller
from winordx.core.inputs import Batch, as_inputs
from winordx.core.series import as_split
from winordx.games.references import PROBE_ROWS

STEPS = 6
LENGTHS = np.array([3, 6, 4, 5])
X = np.random.default_rng(0).normal(size=(4, STEPS, 2)).astype("float32")
REAL = np.arange(STEPS) < LENGTHS[:, None]
SERIES = [x[:length] for x, length in zip(X, LENGTHS)]

METHODS = {
    "WinIT": lambda model: wx.WinIT(model, generator="carry", window=3),
    "Contributions": lambda model: wx.Contributions(model, baseline="mean", method="exact"),
    "OrdShap": lambda model: wx.OrdShap(model, method="exact"),
    "IG": partial(wx.baselines.IntegratedGradients, steps=4),
    "Jump": wx.baselines.Jump,
}
ALL_METHODS = METHODS | {
    "FO": partial(wx.baselines.FO, samples=2),
    "Dynamask": partial(wx.baselines.Dynamask, steps=2, areas=[0.3]),
    "gradients": partial(wx.Contributions, method="gradients", budget=400),
}


def values(model, **options):
    return Predictor(model, output="values", inputs="torch", **options)


def padded(side, value, x=X):
    "`x` with padding at that side, and where it is real."
    at_the_end = np.where(REAL[..., None], x, np.asarray(value, x.dtype))
    if side == "end":
        return at_the_end, REAL
    return np.stack([np.roll(row, STEPS - length, 0) for row, length in zip(at_the_end, LENGTHS)]), REAL[:, ::-1]


def explained(result):
    if hasattr(result, "output"):
        return result.output
    if isinstance(result, wx.OrderExplanation):
        return result.base + result.value.sum(1) + result.order_effect
    return result.predictions[np.arange(len(result)), result.lengths - 1, 0]


def real_scores(result):
    if isinstance(result, wx.OrderExplanation):
        return np.stack([result.value, result.position])
    assert not result.values[~result.data.real].any()
    return result.values[result.data.real]


def recent_mean(x, real):
    "Later steps count more, and the padding not at all."
    weights = real * 0.7 ** real.flip(1).cumsum(1).flip(1)
    x = x.where(real[..., None], 0)
    return ((x[..., 0] + x[..., 1].tanh() * x[..., 0]) * weights).sum(1) / weights.sum(1)


def skips(value):
    return lambda x: recent_mean(x, ~(x.isnan() if np.isnan(value) else x == value).all(2))


def reads_all(x):
    return (x.sin().sum(2) * torch.arange(1, x.shape[1] + 1)).sum(1)


# Padding


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(("side", "value"), [("front", 0), ("front", 99), ("front", np.nan), ("end", -1)])
def test_padding_that_the_model_skips_changes_no_score(name, side, value):
    x, _ = padded(side, value)
    model = values(skips(value), **({"context": STEPS, "pad": "end"} if side == "end" else {}))
    rows = [0, 2, 3]
    result = METHODS[name](model).fit(x, lengths=LENGTHS).attribute(x[rows], lengths=LENGTHS[rows])
    plain = METHODS[name](values(skips(value))).fit(SERIES).attribute([SERIES[row] for row in rows])
    assert real_scores(plain).any()
    assert_allclose(real_scores(result), real_scores(plain), atol=2e-5)


@pytest.mark.parametrize("name", ALL_METHODS)
@pytest.mark.parametrize("side", ["front", "end"])
def test_a_model_that_reads_its_padding_gets_the_users_own(name, side):
    x, real = padded(side, -3)
    stamps = np.where(real, 0, np.random.default_rng(1).normal(size=real.shape)).astype("float32")

    def model(x, flag, stamps):
        assert (x[flag] == -3).all()
        return reads_all(x) + (2 * flag + stamps).sum(1)

    own = model(torch.tensor(x), torch.tensor(~real), torch.tensor(stamps))
    given = {"lengths": LENGTHS, "extras": {"flag": PerStep(~real), "stamps": PerStep(stamps)}}
    predictor = values(model, **({"context": STEPS, "pad": "end"} if side == "end" else {}))
    explainer = wx.OrdShap(predictor, budget=300) if name == "OrdShap" else ALL_METHODS[name](predictor)
    result = explainer.fit(x, lengths=LENGTHS).attribute(x, **given)
    assert_allclose(explained(result), own, atol=1e-4)
    assert real_scores(result).any()


@pytest.mark.parametrize("mode", ["edge", "wrap", "reflect", None])
def test_padding_made_of_real_steps_is_kept_and_data_that_is_cut_off_is_not(mode):
    rows = np.stack([np.pad(series, [(0, STEPS - len(series)), (0, 0)], mode or "constant") for series in SERIES])
    explainer = wx.Contributions(values(reads_all, context=STEPS, pad="end"), baseline=0.0)
    why = explainer.attribute(rows if mode else X, lengths=LENGTHS)
    assert_allclose(why.output, reads_all(torch.tensor(rows)), atol=1e-4)


def test_a_series_without_padding_is_filled_up_as_in_training():
    x, _ = padded("end", -1)
    model = values(skips(-1), context=STEPS, pad="end")
    own = skips(-1)(torch.tensor(X[1:2, :3]))
    explainer = wx.Contributions(model, baseline="mean").fit(x, lengths=LENGTHS)
    assert_allclose(explainer.attribute(X[1:2], at=2).output, own, atol=1e-5)
    assert_allclose(explainer.attribute([X[1, :3], X[1]]).output[:1], own, atol=1e-5)

    monitor = METHODS["WinIT"](model).fit(x, lengths=LENGTHS).monitor()
    assert_allclose([monitor.update(step) for step in X[1, :3]][-1].prediction, own, atol=1e-5)


def test_nan_after_the_real_steps_becomes_zero_only_for_a_model_that_cannot_take_it():
    x, _ = padded("end", np.nan)
    for model, row in [(reads_all, np.nan_to_num(x)), (skips(np.nan), x)]:
        why = wx.Contributions(values(model, context=STEPS, pad="end"), baseline=1.0).attribute(x, lengths=LENGTHS)
        assert_allclose(why.output, model(torch.tensor(row)), atol=1e-4)
    with pytest.raises(ValueError, match="NaN or infinity with which x is padded"):
        wx.Contributions(values(reads_all), baseline=1.0).attribute(padded("front", np.nan)[0], lengths=LENGTHS)


@pytest.mark.parametrize("side", ["front", "end"])
def test_the_report_and_the_evaluation_of_padded_rows(side, tmp_path):
    x, real = padded(side, -1)
    model = values(skips(-1), **({"context": STEPS, "pad": "end"} if side == "end" else {}))
    train = as_split(x, LENGTHS)
    winit = METHODS["WinIT"](model).fit(train)
    report = wx.explain(winit, x, lengths=LENGTHS, background=train, at=-2, show=[0, 1])
    own = [skips(-1)(torch.tensor(series[None, :-1])).item() for series in SERIES[:2]]
    assert_allclose(report.contributions.output, own, atol=1e-5)
    assert_allclose(explained(report.ordshap), own, atol=1e-5)
    assert len(report.episodes) and all(real[episode.series, episode.start] for episode in report.episodes)
    assert "WinIT" in report._repr_html_()

    exp = winit.attribute(x, lengths=LENGTHS, out=tmp_path)
    assert_array_equal(exp.data.real, real)
    options = {"strategies": ["end", "mean"], "k": 2, "fraction": None}
    table = wx.evaluate(model, x, {"WinIT": exp}, lengths=LENGTHS, **options)
    plain = wx.evaluate(values(skips(-1)), SERIES, {"WinIT": winit.with_predictor(values(skips(-1)))}, **options)
    assert_allclose(table.query("method == 'WinIT'")["value"], plain.query("method == 'WinIT'")["value"], atol=1e-5)


def test_a_recurrent_network_keeps_its_fast_route_on_rows_padded_in_front():
    x, _ = padded("front", 0)
    model = wx.models.GRUClassifier(2, hidden=4)
    fast, plain = (
        wx.WinIT(model, generator="carry", engine=engine).attribute(x, lengths=LENGTHS) for engine in ("auto", "prefix")
    )
    assert fast.meta["engine"] == "resume"
    assert_allclose(fast.values, plain.values, atol=1e-6)


@pytest.mark.parametrize("seed", range(40))
def test_the_padded_side_is_found(seed):
    rng = np.random.default_rng(seed)
    side, value = rng.choice(["front", "end"]), [0, -1, -999, np.nan, 7, [0.3, -2.5]][seed % 6]
    data = rng.poisson(1.5, X.shape).astype(float) if seed % 2 else rng.normal(size=X.shape)
    x, real = padded(side, value, data)
    assert_array_equal(as_split(x, LENGTHS).real, real)


def test_leading_zeros_are_data_and_a_toss_up_is_refused():
    counts = padded("end", 0)[0]
    counts[:, :3] = 0
    assert_array_equal(as_split(counts, LENGTHS).real, REAL)
    with pytest.raises(ValueError, match="at the front or at the end"):
        as_split(np.where(REAL[..., None], counts, -1)[[0, 2]], LENGTHS[[0, 2]])


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.randn(6, 2), padding_idx=2)

    def forward(self, tokens):
        return recent_mean(self.table(tokens), tokens != 2)


@pytest.mark.parametrize("name", ["Contributions", "OrdShap"])
@pytest.mark.parametrize("widths", [(3, 0), (0, 3), (1, 2)])
def test_padding_tokens_are_no_players(name, widths):
    explainer = getattr(wx, name)(values(Tokens()), baseline=1)
    tokens = np.array([[3, 0, 5, 4]])
    result = explainer.attribute(np.pad(tokens, [(0, 0), widths], constant_values=2))
    assert_allclose(real_scores(result), real_scores(explainer.attribute(tokens)), atol=1e-6)


@pytest.mark.parametrize(("side", "value"), [("end", 0), ("front", -1)])
def test_unannounced_padding_is_named(side, value):
    x, _ = padded(side, value)
    with pytest.warns(UserWarning, match=r"looks padded.*lengths="):
        wx.WinIT(values(reads_all), generator="carry").attribute(x)
    with pytest.raises(ValueError, match=r"looks padded.*lengths="):
        wx.WinIT(values(lambda x, lengths: reads_all(x)), generator="carry").attribute(x)


# Lengths


@pytest.mark.parametrize("name", METHODS)
def test_a_model_gets_the_real_lengths_of_rows_padded_in_front(name):
    def model(x, lengths):
        return recent_mean(x, torch.arange(x.shape[1]).flip(0) < lengths[:, None])

    x, _ = padded("front", 0)
    result = METHODS[name](values(model)).fit(SERIES).attribute(x[[0, 2]], extras={"lengths": LENGTHS[[0, 2]]})
    plain = METHODS[name](values(model)).fit(SERIES).attribute([SERIES[0], SERIES[2]])
    assert_allclose(real_scores(result), real_scores(plain), atol=2e-5)


def test_a_model_that_reads_past_its_lengths_is_refused_with_a_hint_that_works():
    def model(x, lengths):
        return x.mean((1, 2)) * lengths

    x, _ = padded("end", 0)
    with pytest.raises(ValueError, match=r"reads the padding.*context=6, pad='end'"):
        wx.Contributions(values(model), baseline=0.0).attribute(x, lengths=LENGTHS)
    why = wx.Contributions(values(model, context=STEPS, pad="end"), baseline=0.0).attribute(x, lengths=LENGTHS)
    assert_allclose(why.output, x.mean((1, 2)) * LENGTHS, atol=1e-5)


def test_an_optional_argument_for_the_lengths_must_be_named():
    def model(x, valid_lens=None, max_len=STEPS):
        return x.sum((1, 2)) / (max_len if valid_lens is None else valid_lens)

    window = partial(values, model, context=STEPS, pad="end")
    with pytest.raises(ValueError, match="lengths_as='valid_lens'"):
        wx.Contributions(window(), baseline=0.0).attribute(SERIES)
    why = wx.Contributions(window(lengths_as="valid_lens"), baseline=0.0).attribute(SERIES)
    assert_allclose(why.output, [series.sum() / len(series) for series in SERIES], atol=1e-5)


def test_the_lengths_go_to_the_device_on_which_the_model_takes_them():
    "The meta device computes nothing, but keeps its tensors apart from the CPU's as a GPU does."

    def masks(x, lengths):
        return x.sum(2) * (torch.arange(x.shape[1], device=x.device) < lengths[:, None])

    def packs(x, lengths):
        return nn.utils.rnn.pack_padded_sequence(torch.ones(x.shape), lengths, batch_first=True).data

    for model in (masks, packs):
        caller = Caller(Predictor(model), model, torch.device("meta"), lengths_as="lengths")
        placed = with_lengths_placed(caller, as_inputs(X))
        assert placed.form.lengths_on_device == (model is masks)
        placed.answers(Batch(torch.tensor(X)))


def test_the_checks_stay_within_the_rows_set_aside_for_probing():
    rows = []

    def model(x, lengths, plan):
        rows.append(len(x))
        return x[:, :3].sum((1, 2)) / lengths + plan.reshape(len(x), STEPS).sum(1)

    predictor = Predictor(model, output="values")
    inputs = inputs_for(predictor, padded("end", 0)[0], LENGTHS, {"plan": X[..., 0]})
    with bind(predictor, inputs) as bound:
        check_unmarked(bound, inputs)
    assert 15 < sum(rows) <= PROBE_ROWS


# Extras


@pytest.mark.parametrize("name", ["WinIT", "OrdShap", "FO"])
def test_an_unmarked_extra_as_long_as_the_series(name):
    extras = {"dose": X[:1, :, 0]}
    either = values(lambda x, dose: reads_all(x) + dose.sum(1))
    with pytest.raises(ValueError, match=r"extras\['dose'\].*PerStep"):
        ALL_METHODS[name](either).fit(X).attribute(X[:1], extras=extras)

    static = values(lambda x, dose: reads_all(x) + dose @ torch.ones(STEPS))
    explainer = wx.OrdShap(static, budget=300) if name == "OrdShap" else ALL_METHODS[name](static)
    result = explainer.fit(X).attribute(X[:1], extras=extras)
    assert_allclose(explained(result), reads_all(torch.tensor(X[:1])) + X[0, :, 0].sum(), atol=1e-4)


def test_an_unmarked_extra_does_no_harm_where_nothing_is_cut():
    model = values(lambda x, plan: x.sum((1, 2)) + plan.sum(1))
    why = wx.Contributions(model, baseline=0.0).attribute(X, extras={"plan": X[..., 0]})
    assert_allclose(why.signed, X, atol=1e-5)


WARDS = np.array([4, 0, 0, 0, 1, 4, 0, 1])
RISKS = torch.tensor([0.0, 5, 9, 0, 1])


@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize(
    "effect",
    [
        lambda ward: RISKS[ward.long()],
        lambda ward: nn.functional.one_hot(ward.round().long(), 5).float() @ RISKS,
        lambda ward: 5.0 * (ward == 1) + (ward == 4),
    ],
)
def test_an_extra_of_codes_gets_its_commonest_whatever_its_dtype(effect, dtype):
    x, extras = np.ones((8, 2, 1), "float32"), {"ward": WARDS.astype(dtype)}
    why = wx.Contributions(values(lambda x, ward: effect(ward))).fit(x, extras=extras).attribute(x, extras=extras)
    assert_allclose(why.extras["ward"], RISKS[WARDS], atol=1e-6)


@pytest.mark.parametrize("dtype", [int, float])
def test_a_count_gets_its_mean_whatever_its_dtype(dtype):
    x, extras = np.ones((8, 2, 1), "float32"), {"visits": WARDS.astype(dtype)}
    why = wx.Contributions(values(lambda x, visits: 2.0 * visits)).fit(x, extras=extras).attribute(x, extras=extras)
    assert_allclose(why.extras["visits"], 2 * (WARDS - WARDS.mean()), atol=1e-6)


# Codes among the features


class Coded(nn.Module):
    "It looks feature 0 up, and sorts the count in feature 1 into bins."

    def __init__(self, one_hot=False):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(RISKS[:, None])
        self.one_hot = one_hot

    def forward(self, x):
        codes = x[..., 0].long()
        risks = nn.functional.one_hot(codes, 5).float() @ RISKS if self.one_hot else self.table(codes)[..., 0]
        return (risks + self.table((x[..., 1] // 50).long())[..., 0]).sum(1)


def coded_series():
    rng = np.random.default_rng(0)
    return np.stack([rng.choice([0, 4], (30, 4), p=[0.7, 0.3]), rng.integers(0, 200, (30, 4))], 2).astype("float32")


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("make", [wx.Contributions, wx.OrdShap, partial(wx.WinIT, generator="marginal")])
def test_fit_finds_the_codes_and_not_a_binned_quantity(make, one_hot):
    x = coded_series()
    x[0, 0, 1] = 50  # whose neighbour lies in another bin
    assert list(make(values(Coded(one_hot))).fit(x).categories_.codes) == [0]


def test_codes_without_fit_are_refused_unless_no_value_is_invented():
    x, model = coded_series()[:2], values(Coded())
    for explainer in (wx.Contributions(model, baseline=0.5), wx.baselines.FO(model)):
        with pytest.raises(ValueError, match=r"holds codes.*categorical=\[0"):
            explainer.attribute(x)
    assert wx.WinIT(model, generator="carry").attribute(x).values.any()
    why = wx.Contributions(model, baseline=0.0).attribute(x)
    assert_allclose(why.signed[..., 0], RISKS[x[..., 0].astype(int)], atol=1e-5)


# What a table knows


@pytest.fixture(scope="module")
def stays():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": np.repeat([f"p{n:02}" for n in range(20)], 3), "hour": np.tile(range(3), 20)})
    table["rhythm"] = rng.choice(["flutter", "paced", "sinus"], 60, p=[0.2, 0.1, 0.7])
    table["pulse"] = rng.normal(size=60)
    table["age"] = np.repeat(rng.normal(60, 9, 20), 3)
    table["unit"] = np.repeat(rng.choice(["cardiac", "medical", "surgical"], 20), 3)
    table["unused"] = 1.0
    return wx.datasets.from_frame(table, id="id", time="hour", static=["age", "unit", "unused"])


def of_a_stay(x, age, unit):
    assert (x[..., 0] % 1 == 0).all() and (unit % 1 == 0).all()
    return (2.0 * (x[..., 0] == 0) + x[..., 1]).sum(1) + 0.1 * age + (unit == 1)


@pytest.mark.parametrize("name", ["WinIT", "Contributions", "OrdShap", "FO"])
def test_categories_and_static_inputs_travel_with_a_split(stays, name):
    extras = stays.extras(stays.test)
    own = of_a_stay(*map(torch.tensor, (stays.test.x, extras["age"], extras["unit"])))
    explainer = ALL_METHODS[name](values(of_a_stay))
    result = (explainer if name == "FO" else explainer.fit(stays.train)).attribute(stays.test)
    assert_allclose(explained(result), own, atol=1e-5)
    assert result.meta["categories"]["rhythm"] == ["flutter", "paced", "sinus"]


def test_static_inputs_are_scored_and_saved(stays, tmp_path):
    explainer = wx.Contributions(values(of_a_stay), baseline="mean").fit(stays.train)
    why = explainer.attribute(stays.test, out=tmp_path)
    ages = [stays.extras(part)["age"] for part in (stays.test, stays.train)]
    assert_allclose(why.extras["age"], 0.1 * (ages[0] - ages[1].mean()), atol=1e-5)
    assert_array_equal(why.data.static["age"], ages[0])
    assert why.data.categories == stays.categories

    with pytest.raises(ValueError, match=r"other units\. Pass extras= to fit too"):
        explainer.attribute(stays.test, extras={"age": ages[0] / 100})
    with pytest.raises(ValueError, match="'rhythm' holds codes"):
        wx.OrdShap(values(lambda x: x.sum((1, 2)))).fit(stays.train.x).attribute(stays.test)


def test_pandas_arguments_go_by_their_index_where_the_data_has_ids():
    data = replace(as_split(X), ids=np.array(list("abcd")))
    table = pd.DataFrame({"n": LENGTHS, "dose": [1.0, 2.5, 3.0, 4.0], "label": [0, 1, 1, 0]}, index=data.ids)
    shuffled = table.iloc[[2, 0, 3, 1]]
    explainer = wx.Contributions(values(lambda x, dose: x.sum(1) * dose[:, None]), baseline=0.0)

    def output(x, table):
        return explainer.attribute(x, lengths=table["n"], extras={"dose": table["dose"]}, target=table["label"]).output

    own = [series[:, label].sum() * dose for series, dose, label in zip(SERIES, table["dose"], table["label"])]
    assert_allclose(output(data, shuffled), own, atol=1e-5)
    assert_allclose(output(X, table.set_axis([2, 0, 3, 1])), own, atol=1e-5)
    with pytest.raises(ValueError, match="lacks the id b"):
        output(data, shuffled[:3])

    for ids, given in [(data.ids, shuffled), (pd.Series(data.ids), table.reset_index())]:
        train = wx.datasets.from_arrays(X, given["label"], lengths=given["n"], ids=ids).train
        assert_array_equal([train.y, train.lengths], table.loc[train.ids, ["label", "n"]].T)


# Memory


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 500), nn.Tanh(), nn.Linear(500, 1))

    def forward(self, x):
        return self.layers(x).sum((1, 2)).tanh()


@pytest.mark.parametrize("name", ALL_METHODS)
def test_every_method_halves_its_batches_when_memory_runs_out(name):
    x = (
        np.random.default_rng(0)
        .normal(size=(3 if name in ("OrdShap", "Contributions") else 12, 4, 2))
        .astype("float32")
    )
    explainer = ALL_METHODS[name](values(Wide())).fit(x)
    roomy = explainer.attribute(x)
    times_out_of_memory = Counter()

    def limited(layer, inputs):
        if len(inputs[0]) > 8:
            times_out_of_memory["model"] += 1
            raise torch.cuda.OutOfMemoryError

    explainer.predictor.model.layers.register_forward_pre_hook(limited)
    tight = explainer.attribute(x)
    assert times_out_of_memory and tight.meta.get("estimator") == roomy.meta.get("estimator")
    assert_allclose(real_scores(tight), real_scores(roomy), atol=1e-4)
