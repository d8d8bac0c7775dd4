"""Contributions against Shapley values worked out by hand, closed forms and plain equivalent models."""

import math
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from zoo import MODELS, D, H, Net, gru, last_logits, logits, plain, series

import winordx as wx
from winordx.core.series import as_split
from winordx.report.checking import instability

SAVED = Path(__file__).with_name("formats") / "contributions.wx"


def values(function, **options):
    return wx.Predictor(function, output="values", inputs="torch", **options)


def shapley(worth, players):
    """The textbook sum over coalitions. `worth` takes a boolean for each player."""
    table = {present: float(worth(np.array(present))) for present in product([False, True], repeat=players)}
    result = np.zeros(players)
    for present, player in product(table, range(players)):
        if not present[player]:
            joined = (*present[:player], True, *present[player + 1 :])
            result[player] += (table[joined] - table[present]) / (players * math.comb(players - 1, sum(present)))
    return result


def by_cells(function, x, reference=0.0, owners=None):
    """Shapley values of the players `owners` of one series, spread evenly over their cells."""
    owners = np.arange(x.size).reshape(x.shape) if owners is None else np.broadcast_to(owners, x.shape)

    def worth(present):
        with torch.no_grad():
            return function(torch.tensor(np.where(present[owners], x, reference))[None])

    return (shapley(worth, owners.max() + 1) / np.bincount(owners.ravel()))[owners]


def total(why):
    extras = sum(scores.reshape(len(why), -1).sum(1) for scores in why.extras.values())
    return why.base + why.signed.sum((1, 2)) + extras


def tangled(x):
    """Every cell interacts with every other, and every place has a weight of its own."""
    weights = torch.arange(1, x[0].numel() + 1, dtype=x.dtype).sin().reshape(x.shape[1:])
    return (x * weights).sum((1, 2)).tanh() + x.amax((1, 2))


def small_gru(**options):
    return wx.models.GRUClassifier(D, hidden=H, **options).double().eval()


def doubles(*args, **options):
    return series(*args, **options).astype(float)


CALLS = []


def counted(function):
    def call(x):
        CALLS.append(len(x))
        return function(x)

    CALLS.clear()
    return values(call)


# The sum


@pytest.mark.parametrize("name", MODELS)
def test_adds_up_to_the_models_own_output_on_every_model_in_the_zoo(name):
    torch.manual_seed(0)
    model, x = MODELS[name][1]().eval(), series(2)
    why = wx.Contributions(logits(model), baseline="mean", budget=330).fit(x).attribute(x)

    def log_odds(x):
        raw = last_logits(model, torch.tensor(x)).detach().double()
        return raw[:, 0] if raw.shape[1] == 1 else raw.softmax(1)[range(len(x)), why.target.tolist()].logit()

    assert_allclose(total(why), why.output, atol=1e-10)
    assert_allclose(why.output, log_odds(x), atol=1e-4)
    assert_allclose(why.base, log_odds(np.broadcast_to(x.mean((0, 1)), x.shape).copy()), atol=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_adds_up_within_the_budget_for_any_shape(seed):
    rng = np.random.default_rng(seed)
    steps, features = rng.integers(1, 60), rng.integers(1, 6)
    x = rng.normal(size=(3, steps, features)) * (rng.random((3, steps, features)) < rng.choice([0.2, 1]))
    x[:, 0, 0] = 1
    lengths = rng.integers(1, steps + 1, 3)
    budget, block = int(rng.integers(330, 1200)), rng.choice([None, 8])
    why = wx.Contributions(values(tangled), baseline=0.0, budget=budget).attribute(x, lengths=lengths, block=block)
    real = [tangled(torch.tensor(x[s : s + 1, :length])).item() for s, length in enumerate(lengths)]
    assert_allclose(total(why), real, atol=1e-10)
    assert not why.signed[~why.data.real | (x == 0).all(2)].any()
    assert why.calls.max() <= budget
    for s in range(3):
        assert_allclose(why.stretches(s, rows=2)["contribution"].sum(), why.output[s] - why.base[s], atol=1e-10)


# Shapley values


def test_blocks_equal_enumerated_shapley_values():
    model, x = small_gru(), doubles(1, 5)
    why = wx.Contributions(model, baseline=0.3).attribute(x, block=3)
    owners = np.arange(5)[:, None] // 3 * D + np.arange(D)
    assert_allclose(why.signed[0], by_cells(lambda x: model(x)[0, -1], x[0], 0.3, owners), atol=1e-12)
    assert why.meta["players"] == "blocks"
    assert not why.total_se.any()


@pytest.mark.parametrize("steps, budget", [(2, None), (40, None), (96, None), (400, None), (96, 1000), (8, 120)])
@pytest.mark.parametrize("method", ["auto", "mc"])
def test_a_linear_model_gets_its_terms(steps, budget, method):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(steps * 5, 1)), series(2, steps, 5)
    why = (
        wx.Contributions(values(model, context=steps), method=method, baseline="mean", budget=budget)
        .fit(x)
        .attribute(x)
    )
    weights = model[1].weight.detach().numpy().reshape(steps, 5)
    assert_allclose(why.signed, weights * (x - x.mean((0, 1))), atol=3e-6)
    assert why.meta["players"] == "cells"
    assert why.calls.max() <= (budget or max(2048, 20 * steps))


def test_an_error_of_zero_means_exact():
    x = np.ones((1, 4, 3))
    all_three = values(lambda x: x[:, 0].prod(1))
    for seed in range(30):
        why = wx.Contributions(all_three, baseline=0.0, budget=90, seed=seed).attribute(x)
        assert (why.total_se[0] > 0).all()


@pytest.mark.parametrize("steps", [3, 30, 150])
def test_an_ignored_feature_scores_exactly_zero(steps):
    model, x = wx.models.GRUClassifier(D, hidden=13).eval(), series(3, steps)
    model.rnn.weight_ih_l0.data[:, 1] = 0
    why = wx.Contributions(model, budget=720).fit(x).attribute(x)
    assert not why.signed[..., 1].any()
    assert why.signed[..., 0].any(1).all()


def test_rounding_that_depends_on_the_place_in_the_batch_gives_no_score():
    def jittery(x):
        return tangled(x[..., :2]) * (1 + 2e-7 * (torch.arange(len(x)) % 2))

    why = wx.Contributions(values(jittery), baseline=0.0).attribute(series(1, 20))
    assert not why.signed[..., 2].any()
    assert_allclose(total(why), why.output, atol=1e-12)


def test_the_largest_cause_is_found_and_equal_evidence_shares_equally():
    x = np.zeros((1, 12, 1), "float32")
    x[0, [3, 8], 0] = [2, -1]
    why = wx.Contributions(values(lambda x: x.sum(1), context=12)).fit(0 * x).attribute(x)
    assert_array_equal(why.signed, x)
    assert why.top(2)["time"].tolist() == [3, 8]

    pooled = wx.Predictor(lambda x: 40 * x.mean((1, 2))[:, None] - 4, output="logits", inputs="torch", context=100)
    why = wx.Contributions(pooled, baseline=0.0).attribute(np.ones((1, 100, 1), "float32"))
    assert_allclose(why.signed, 0.4, atol=1e-5)


def test_a_saturated_model_gets_a_useful_answer():
    x = np.array([[[60.0], [0.5], [-20]]], "float32")
    why = wx.Contributions(wx.Predictor(lambda x: x.sum(1), output="logits"), baseline=0.0).attribute(x)
    assert_allclose(why.signed, x, atol=1e-5)
    why = wx.Contributions(wx.Predictor(lambda x: x.sum(1).sigmoid(), output="probs"), baseline=0.0).attribute(x)
    assert why.signed[0, 0, 0] > why.signed[0, 1, 0] > 0 > why.signed[0, 2, 0]


def test_a_planted_stretch_leads_in_a_series_of_ten_thousand_steps():
    x = series(1, 10_000, 1)
    x[0, 7000:7020] += 4

    def strongest_window(x):
        return nn.functional.avg_pool1d(x[..., 0], 20, 10).amax(1)

    why = wx.Contributions(counted(strongest_window), baseline=0.0).attribute(x)
    first = why.stretches(0).iloc[0]
    assert abs(first["from"] - 7000) <= 2 and abs(first["to"] - 7019) <= 2
    assert sum(CALLS) <= 4 * 4096


def test_three_hundred_features_get_standard_errors():
    why = wx.Contributions(values(tangled), baseline=0.0).attribute(series(1, 6, 300))
    assert why.calls[0] > 2048
    assert (why.total_se > 0).all()


# Which output, and against what


def test_scales_targets_and_versus():
    model, x = small_gru(n_classes=3), doubles(1, 2)
    data = replace(as_split(x), classes=("well", "ill", "dead"))

    def last(x):
        return model(x)[0, -1]

    cases = [
        ({"target": "ill"}, lambda x: last(x).softmax(0)[1].logit()),
        ({"target": 2, "versus": "well"}, lambda x: last(x)[2] - last(x)[0]),
        ({"target": 1, "scale": "output"}, lambda x: last(x).softmax(0)[1]),
        ({"target": 1, "versus": 2, "scale": "output"}, lambda x: last(x).softmax(0)[1] - last(x).softmax(0)[2]),
    ]
    for options, function in cases:
        why = wx.Contributions(model, baseline=0.0, **options).attribute(data)
        assert_allclose(why.signed[0], by_cells(function, x[0]), atol=1e-12)

    best, second, _ = last(torch.tensor(x)).argsort(descending=True).tolist()
    assert wx.Contributions(model, baseline=0.0).attribute(x).target == best
    assert wx.Contributions(model, baseline=0.0, versus=best).attribute(x).target == second


def test_the_two_classes_of_a_binary_model_mirror_each_other():
    model, x = small_gru(), doubles(1, 2)
    two_logits = logits(lambda x: torch.cat([0 * model(x), model(x)], -1))
    one, zero, of_two = (
        wx.Contributions(which, baseline=0.0, target=target).attribute(x).signed
        for which, target in [(model, None), (model, 0), (two_logits, None)]
    )
    assert_allclose(zero, -one, atol=1e-12)
    assert_allclose(of_two, one, atol=1e-12)


def forecaster(x):
    """(series, 4 horizons, 2 variables)."""
    return torch.arange(1, 5)[:, None] * x[:, -3:].tanh().prod(1, keepdim=True) + x.mean((1, 2), keepdim=True)


def test_a_horizon_and_variable():
    x = doubles(1, 3, 2)
    why = wx.Contributions(values(forecaster), baseline=0.0, target=(2, 1)).attribute(x)
    assert_allclose(why.signed[0], by_cells(lambda x: forecaster(x)[0, 2, 1], x[0]), atol=1e-12)
    assert why.output_names[0] == "output (2, 1)"
    _, _, forecast, explained = why.plot_forecast().axes[0].lines
    assert_allclose(forecast.get_ydata(), forecaster(torch.tensor(x))[0, :, 1])
    assert_allclose(explained.get_xydata(), [[5, why.output[0]]])
    with pytest.raises(ValueError, match="target="):
        wx.Contributions(values(forecaster), baseline=0.0).attribute(x)


def test_several_references_are_averaged():
    x, references = doubles(1, 3, 2), doubles(3, 3, 2, seed=1)
    why = wx.Contributions(values(tangled), baseline=references).attribute(x)
    assert_allclose(why.signed[0], np.mean([by_cells(tangled, x[0], one) for one in references], 0), atol=1e-12)
    assert why.calls[0] == 3 * 2**6 - 2  # with everybody present, the three rows are one


def test_groups_play_as_one_and_the_rest_stays_real():
    x = doubles(1, 3, 4)
    why = wx.Contributions(values(tangled), baseline=0.0, groups={"a": [0, 2], "b": [3]}).attribute(x)

    def worth(present):
        a, b = present.reshape(3, 2).T
        return tangled(torch.tensor(x * np.stack([a, [True] * 3, a, b], 1)))

    assert_allclose(why.signed[0].ravel(), shapley(worth, 6), atol=1e-12)
    assert why.total_se.shape == (1, 2)
    with pytest.raises(ValueError, match="one group"):
        wx.Contributions(values(tangled), baseline=0.0, groups=[[0, 1], [1]]).attribute(x)


# Which step


def test_a_bidirectional_model_is_explained_at_its_real_output():
    torch.manual_seed(0)
    model, x = Net(plain, rnn=gru(1, H // 2, bidirectional=True)).double(), doubles(1, 7, 1)
    why = wx.Contributions(logits(model), baseline=0.0).attribute(x, at=3)
    assert_allclose(why.signed[0], by_cells(lambda x: model(x)[0, 3], x[0]), atol=1e-12)
    assert why.signed[0, 4:].all()
    assert len(why.to_frame()) == 7


def test_a_causal_model_gives_the_future_nothing():
    model, x = small_gru(), doubles(1, 200)
    expected = by_cells(lambda x: model(x)[0, -1], x[0, :2])
    for predictor in (model, logits(lambda x: model(x)[:, -1])):
        why = wx.Contributions(predictor, baseline=0.0).attribute(x, at=1)
        assert_allclose(why.signed[0, :2], expected, atol=1e-12)
        assert not why.signed[0, 2:].any()


def test_a_window_scores_only_the_steps_that_it_reads():
    x = doubles(1, 9, 2)
    why = wx.Contributions(values(tangled, context=3), baseline=0.0).attribute(x, at=5)
    assert_allclose(why.signed[0, 3:6], by_cells(tangled, x[0, 3:6]), atol=1e-12)
    assert np.count_nonzero(why.signed) == 6
    with pytest.raises(ValueError, match="the first is at step 2"):
        wx.Contributions(values(tangled, context=3), baseline=0.0).attribute(x, at=1)


@pytest.mark.parametrize("per_step", [True, False])
def test_since_explains_the_move_against_the_past_carried_forward(per_step):
    model, x = small_gru(), doubles(1, 8)
    predictor = model if per_step else logits(lambda x: model(x)[:, -1])
    why = wx.Contributions(predictor).attribute(x, since=4, at=6)
    past = torch.tensor(x[:, :5])
    expected = by_cells(lambda new: model(torch.cat([past, new], 1))[0, -1], x[0, 5:7], x[0, 4])
    assert_allclose(why.signed[0, 5:7], expected, atol=1e-12)
    assert np.count_nonzero(why.signed) == 6
    assert_allclose(why.earlier, model(past)[0, -1].detach())
    assert "prediction at step 4" in [label.get_text() for label in why.waterfall().axes[0].get_yticklabels()]


# Models that take more than one clean array


def test_static_future_and_coded_extras_equal_the_same_numbers_as_features():
    rng = np.random.default_rng(0)
    x, age, plan = doubles(20, 2, 1), rng.normal(60, 9, 20), rng.normal(size=(20, 3, 1))
    ward = np.array([0] + [3] * 12 + [1] * 7)
    risk = torch.tensor([0.5, -1, 99, 0.2])  # ward 2 is the mean of the codes, and does not exist

    def model(x, age, plan, ward):
        return (x.sum((1, 2)) * age / 60 + plan.prod(1)[:, 0]).tanh() * risk[ward]

    extras = {"age": age, "plan": plan, "ward": ward}
    explainer = wx.Contributions(values(model)).fit(x, extras=extras)
    why = explainer.attribute(x[:1], extras={name: array[:1] for name, array in extras.items()})

    def plain_model(row):
        return model(row[:, :2, None], row[:, 2], row[:, 3:6, None], row[:, 6].long())

    real = np.r_[x[0, :, 0], age[0], plan[0, :, 0], ward[0]]
    expected = by_cells(plain_model, real, np.r_[[x.mean()] * 2, age.mean(), plan.mean(0)[:, 0], 3])
    scores = [why.signed, *why.extras.values()]
    assert_allclose(np.concatenate([array.ravel() for array in scores]), expected, atol=1e-12)
    assert {name: array.shape for name, array in why.extras.items()} == {"age": (1,), "plan": (1, 3, 1), "ward": (1,)}
    assert {"age", "plan", "ward"} <= set(why.stretches()["feature"]) & set(why.summary()["feature"])


def test_codes_in_a_float_extra_are_declared_or_found():
    risk = nn.Embedding.from_pretrained(torch.tensor([[0.0], [1], [99], [4]]))
    model = values(lambda x, ward: x.sum(1) + risk(ward.long()))
    x, extras = series(5, 2, 1), {"ward": np.array([3, 3, 3, 1, 0], "float32")}
    found = wx.Contributions(model).fit(x, extras=extras).attribute(x, extras=extras)
    assert_allclose(found.extras["ward"], [0, 0, 0, -3, -4], atol=1e-6)
    why = wx.Contributions(model).fit(x, extras=extras, categorical=["ward"]).attribute(x, extras=extras)
    assert_allclose(why.extras["ward"], [0, 0, 0, -3, -4], atol=1e-6)


def test_extras_that_fit_did_not_see_stay_as_they_are():
    x = doubles(2, 3, 1)
    scaled = values(lambda x, dose: x.sum((1, 2)) * dose)
    why = wx.Contributions(scaled, baseline=0.0).attribute(x, extras={"dose": [2.0, -3.0]})
    assert_allclose(why.signed, x * np.array([2, -3])[:, None, None])
    assert not why.extras


def test_a_mask_says_missing_where_a_cell_is_removed():
    x = doubles(1, 4, 2)
    x[0, 0, 0] = 0  # measured, and equal to the reference: only its mask changes
    mask = np.array([[[1, 1], [0, 1], [1, 0], [1, 1]]], float)
    x *= mask
    extras = {"mask": wx.PerStep(mask, removed=0)}
    model = values(lambda x, mask: tangled(x * mask + 0.7 * mask))
    why = wx.Contributions(model, baseline=0.0).fit(x, extras=extras).attribute(x, extras=extras)
    assert_allclose(why.signed[0], by_cells(tangled, (x + 0.7 * mask)[0]), atol=1e-12)
    assert not why.extras


def test_a_per_step_extra_is_scored_like_a_feature():
    both = doubles(6, 5, 2)
    lengths = [5, 3, 4, 5, 2, 5]
    extras = {"gap": wx.PerStep(both[..., 1])}
    model = values(lambda x, gap: tangled(torch.cat([x, gap[..., None]], 2)))
    for options in ({}, {"since": 0}, {"at": 1}):
        explainer = wx.Contributions(model).fit(both[..., :1], lengths=lengths, extras=extras)
        why = explainer.attribute(both[..., :1], lengths=lengths, extras=extras, **options)
        plain_explainer = wx.Contributions(values(tangled)).fit(both, lengths=lengths)
        expected = plain_explainer.attribute(both, lengths=lengths, **options).signed
        assert_allclose(np.dstack([why.signed, why.extras["gap"]]), expected, atol=1e-12)


def test_codes_are_replaced_by_the_commonest_and_shown_by_name():
    risk = nn.Embedding.from_pretrained(torch.tensor([[0.0], [0], [99], [4], [0]]))
    train = np.array([0, 4, 4, 0, 4, 3], "float32").reshape(1, 6, 1)
    model = logits(lambda x: risk(x[..., 0].long()).sum(1))
    explainer = wx.Contributions(model, baseline="mean").fit(train, categorical={"feature 0": list("abcde")})
    why = explainer.attribute(train)
    assert_allclose(why.signed.ravel(), [0, 0, 0, 0, 0, 4])
    assert why.stretches()["value"][0] == "d"


@pytest.mark.parametrize("pad", ["end", "front"])
def test_padded_and_fixed_batch_models_equal_a_plain_one(pad):
    def rigid(x):
        return tangled(x.reshape(7, 6, 2))

    def padded(x):
        return tangled(nn.functional.pad(x, (0, 0, 0, 3) if pad == "end" else (0, 0, 3, 0)))

    x = doubles(1, 6, 2)
    why = wx.Contributions(values(rigid, context=6, pad=pad, batch_size=7), baseline=0.5).attribute(x, lengths=[3])
    assert_allclose(why.signed[0, :3], by_cells(padded, x[0, :3], 0.5), atol=1e-12)
    assert not why.signed[0, 3:].any()


def test_missing_values_stay_missing_and_score_nothing():
    x = doubles(1, 3, 2)
    x[0, 1, 0] = np.nan
    why = wx.Contributions(values(lambda x: tangled(x.nan_to_num(2))), baseline=0.0).attribute(x)
    assert_allclose(why.signed[0], by_cells(tangled, np.nan_to_num(x[0], nan=2), 2 * np.isnan(x[0])), atol=1e-12)


def test_tokens_reach_the_model_as_tokens():
    model, tokens = wx.models.TransformerClassifier(9, hidden=8).double().eval(), np.array([[3, 1, 4, 1, 5]])
    why = wx.Contributions(model, baseline=0).attribute(tokens)
    assert_allclose(why.signed[0, :, 0], by_cells(model, tokens[0], 0), atol=1e-10)
    assert (why.stretches()["from"] == why.stretches()["to"]).all()


def test_a_scikit_learn_model_by_class_name():
    from sklearn.linear_model import LogisticRegression

    x = doubles(60, 4, 2)
    model = LogisticRegression().fit(x.reshape(60, -1), np.where(x[:, -1, 0] > 0, "up", "down"))
    why = wx.Contributions(wx.Predictor(model, context=4), target="down").fit(x).attribute(x[:2])
    assert_allclose(why.signed, -model.coef_.reshape(4, 2) * (x[:2] - x.mean((0, 1))), atol=1e-9)
    assert "“down”" in why.sentence()


# Text


@pytest.fixture(scope="module")
def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[MASK]", "[CLS]", "[SEP]", "the", "soup", "was", "cold", "##er", "hot"]
    inner = tokenizers.Tokenizer(tokenizers.models.WordPiece({w: i for i, w in enumerate(words)}, unk_token="[UNK]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 4), ("[CLS]", 3))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        unk_token="[UNK]",
        mask_token="[MASK]",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


def bert(**options):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=11, initializer_range=0.5, **sizes, **options)
    return transformers.BertForSequenceClassification(config).double().eval()


@pytest.mark.parametrize(
    "head, options, read",
    [
        ({"num_labels": 3}, {"target": "LABEL_2", "versus": 0}, lambda raw: raw[2] - raw[0]),
        ({"num_labels": 1, "problem_type": "regression"}, {}, lambda raw: raw[0]),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, {"target": 1}, lambda raw: raw[1]),
    ],
)
def test_words_equal_shapley_values_of_masked_tokens(tokenizer, head, options, read):
    model = bert(**head)
    why = wx.Contributions.for_text(model, ["soup was colder", "hot"], tokenizer=tokenizer, **options)

    def on_tokens(tokens):
        return read(model(nn.functional.pad(nn.functional.pad(tokens, (1, 0), value=3), (0, 1), value=4)).logits[0])

    expected = by_cells(on_tokens, np.array([6, 7, 8, 9]), 2, owners=np.array([0, 1, 2, 2]))
    assert_allclose(why.signed[0, :, 0], expected, atol=1e-9)
    table = why.stretches(0).set_index("feature")
    assert_allclose(table.loc["“colder”", "contribution"], expected[2:].sum())
    assert len(why.plot(1).axes[0].patches) == 1


def test_a_pair_of_sentences(tokenizer):
    model = bert(num_labels=2)
    why = wx.Contributions.for_text(model, ["the soup"], pairs=["hot"], tokenizer=tokenizer)

    def on_tokens(tokens):
        first, second, third = tokens[0].tolist()
        types = torch.tensor([[0, 0, 0, 0, 1, 1]])
        return model(torch.tensor([[3, first, second, 4, third, 4]]), token_type_ids=types).logits[0].diff()

    table = why.stretches(0).set_index("feature")
    expected = by_cells(on_tokens, np.array([5, 6, 10]), 2)
    assert_allclose(table.loc[["“the”", "“soup”", "“hot”"], "contribution"], expected, atol=1e-9)


def test_the_next_token_of_a_language_model(tokenizer):
    import transformers

    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 3, "eos_token_id": 4}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=11, initializer_range=0.5, **sizes))
    model = model.double().eval()
    why = wx.Contributions.for_text(model, "the soup was", tokenizer=tokenizer, target="hot", versus="cold")

    def on_tokens(tokens):
        opened = nn.functional.pad(tokens, (1, 0), value=3)
        raw = model(opened, token_type_ids=0 * opened).logits[0, -1]
        return raw[10] - raw[8]

    assert_allclose(why.signed[0, :, 0], by_cells(on_tokens, np.array([5, 6, 7]), 2), atol=1e-9)
    assert why.predictions.shape == (1, 3, 1)  # not the whole vocabulary
    assert "hot" in why.sentence() and "cold" in why.sentence()


# The same result, however it is computed


def test_a_series_does_not_depend_on_its_neighbours_or_the_folder(tmp_path):
    model, x = wx.models.GRUClassifier(D, hidden=H).eval(), series(5, 100)
    lengths = [100, 100, 3, 100, 40]
    explainer = wx.Contributions(model, baseline="mean", budget=1000).fit(x)
    together = explainer.attribute(x, lengths=lengths)
    assert together.meta["estimator"] == "exact, gradients"
    for s in (1, 2, 4):
        alone = explainer.attribute(x[s : s + 1, : lengths[s]])
        assert_allclose(alone.signed[0], together.signed[s, : lengths[s]], atol=1e-5)
    sharded = explainer.attribute(x, lengths=lengths, out=tmp_path)
    assert_allclose(sharded.signed, together.signed, atol=1e-5)
    assert sharded.meta["estimator"] == "exact, gradients"


def test_rows_of_different_series_share_a_call():
    wx.Contributions(counted(tangled), baseline=0.0).attribute(doubles(100, 2, 2))
    assert len(CALLS) < 20


@pytest.mark.parametrize("steps", [3, 20, 100])
@pytest.mark.parametrize("factor", [1e-12, 1e12])
def test_units_change_nothing_but_the_numbers(steps, factor):
    x, units = doubles(2, steps), np.array([1, factor, 1])
    why = wx.Contributions(values(tangled), budget=700).fit(x).attribute(x)
    rescaled_model = values(lambda x: factor * tangled(x / torch.tensor(units)))
    rescaled = wx.Contributions(rescaled_model, budget=700).fit(x * units).attribute(x * units)
    assert_allclose(rescaled.signed / factor, why.signed, atol=1e-9)
    assert_allclose(rescaled.total_se / factor, why.total_se, atol=1e-9)


def test_a_float32_model_meets_no_float64_until_its_outputs_are_read():
    class Doubles(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
                self.largest = max(self.largest, result[0].numel() if result.ndim > 1 else 1)
            return result

    model, x = wx.models.GRUClassifier(D, hidden=H).eval(), doubles(2, 100)
    explainer = wx.Contributions(model, budget=400).fit(x)
    with Doubles() as seen:
        explainer.attribute(x)
    assert seen.largest <= 2  # the two classes of one row, which are on the CPU by then


# What cannot be answered says what to do


def test_refusals():
    x, model = doubles(1, 100), values(tangled)
    cases = [
        ({"budget": 30}, {}, r"budget=30 is too small.*Pass budget=\d+ or more"),
        ({"budget": 400, "method": "mc"}, {"block": 1}, "too small.*300 players.*larger block="),
        ({}, {"at": 3, "since": 5}, "since=5 must come before at=3"),
        ({}, {"at": 100}, "at=100 is outside series 0"),
        ({"versus": 0}, {}, "regression. Leave it out"),
        ({"scale": "logit"}, {}, "'auto', 'output'"),
    ]
    for settings, options, message in cases:
        with pytest.raises(ValueError, match=message):
            wx.Contributions(model, baseline=0.0, **settings).attribute(x, **options)
    with pytest.raises(ValueError, match=r"fit\(train_x\)"):
        wx.Contributions(model).attribute(x)
    with pytest.raises(ValueError, match="two different classes"):
        wx.Contributions(small_gru(), baseline=0.0, target=1, versus=1).attribute(x)
    with pytest.raises(ValueError, match="larger block="):
        wx.Contributions(model, baseline=0.0).attribute(doubles(1, 20_000, 1), block=1)


def test_labels_and_flat_outputs_draw_a_warning():
    x = doubles(2, 3, 1) + 2
    with pytest.warns(UserWarning, match="only 0 and 1.*logits or probabilities"):
        wx.Contributions(wx.Predictor(lambda x: (x.sum(1) > 1).double(), output="probs"), baseline=0.0).attribute(x)
    with pytest.warns(UserWarning, match="Every contribution is 0"):
        flat = wx.Contributions(values(tangled), baseline=1.0).attribute(np.ones((1, 3, 1)))
    assert "No input moves it" in flat.sentence()
    assert not flat.waterfall().axes[0].patches


# Reading and keeping the result


def stay():
    """The result in tests/formats/contributions.wx was made by this function."""
    x = np.array([[[0, 0], [1, 0], [2, -1], [0, 0]], [[1, 1], [0, 0], [0, 0], [0, 0]]], float)
    data = as_split(x, lengths=[4, 2], feature_names=["pulse $1 or $2", "<b>pressure"])
    data = replace(data, raw=[80, 120] + 20 * x, units=("bpm", "mmHg"), time_unit="hour", classes=("lived", "died"))
    model = wx.Predictor(lambda x, age: x.sum((1, 2)) + (age - 70) / 20, output="logits", inputs="torch")
    explainer = wx.Contributions(model, baseline=0.0).fit(data, extras={"age": [40.0, 60.0]})
    return explainer.attribute(data, extras={"age": [80.0, 50.0]})


def check_stay(why):
    table = why.stretches(0, rows=2)
    assert table["feature"].tolist() == ["pulse $1 or $2", "age", "all else"]
    assert table.loc[0, ["from", "to", "value", "unit"]].tolist() == [1, 2, 110, "bpm"]
    assert_allclose(table["contribution"], [3, 1.5, -1])
    assert why.sentence(0) == (
        "The model puts the probability of “died” at 92.4%, compared with 27% for the reference input. "
        "It is raised most by pulse $1 or $2 = 110 bpm (mean of hours 1 to 2) and age = 80. "
        "It is lowered most by <b>pressure = 100 mmHg (hour 2)."
    )
    bars = why.waterfall(0, rows=2).axes[0].patches
    assert_allclose([(bar.get_x(), bar.get_width()) for bar in bars], [(-1, 3), (2, 1.5), (3.5, -1)])
    assert_allclose(why.plot(0).axes[0].images[0].get_array(), [[0, 1, 2, 0]], atol=1e-12)
    assert "<b>pressure" not in why._repr_html_()
    assert_allclose(why[1].stretches()["contribution"], [1, 1, 0])


def test_tables_sentences_and_pictures_agree_and_survive_saving(tmp_path):
    why = stay()
    check_stay(why)
    why.save(tmp_path / "why.wx")
    check_stay(wx.load(tmp_path / "why.wx"))


def test_a_saved_file_still_opens():
    check_stay(wx.load(SAVED))


def test_instability_names_what_changed_and_is_quiet_otherwise():
    x = doubles(1, 150)
    x[0, 60:70, 1] += 5

    def explained(**settings):
        model = values(lambda x: nn.functional.avg_pool1d(x[..., 1], 10, 1).amax(1) + 0.1 * x[:, -1, 0])
        return wx.Contributions(model, **{"baseline": 0.0, **settings}).attribute(x)

    why = explained()
    assert instability(why, explained(seed=1)) is None
    assert "With another reference, feature 0" in instability(why, explained(baseline=[-100.0, 0, 0]))


@pytest.mark.parametrize("options", [{}, {"baseline": "samples"}, {"interactions": 4}])
def test_training_series_fit_in_the_budget_and_in_its_hint(options):
    train = np.random.default_rng(0).normal(size=(70, 20, 3))
    rows = []

    def power(x):
        rows.append(len(x))
        return x.square().sum((1, 2))

    def rows_for(budget):
        explainer = wx.Contributions(values(power), method="mc", budget=budget, **options).fit(train)
        rows.clear()
        explainer.attribute(train[:1], block=1)
        return sum(rows)

    with pytest.raises(ValueError, match="Pass budget=") as refusal:
        rows_for(20)
    hint = int(str(refusal.value).split("Pass budget=")[1].split()[0])
    assert rows_for(hint) <= hint
    assert rows_for(500) <= 500


def test_against_meets_the_real_steps_of_a_series_padded_at_the_front():
    x = np.ones((2, 6, 1))
    x[1, :3] = 0
    against = [np.full((6, 1), 2.0), np.array([[2.0], [3], [4]])]
    why = wx.Contributions(values(lambda x: x.sum((1, 2)))).attribute(x, lengths=[6, 3], against=against)
    assert_allclose(why.signed[1, :, 0], [0, 0, 0, -1, -2, -3], atol=1e-6)


@pytest.mark.parametrize("step", [{"since": -5}, {"at": 1}])
def test_a_step_in_the_padding_at_the_front_is_refused(step):
    x = np.ones((2, 6, 1))
    x[1, :3] = -99
    with pytest.raises(ValueError, match="outside series 1, which has 3 steps, from 3 to 5"):
        wx.Contributions(values(lambda x: x.sum((1, 2))), baseline=0.0).attribute(x, lengths=[6, 3], **step)


def test_one_player_has_no_pairs_to_plot():
    explainer = wx.Contributions(values(lambda x: x.sum((1, 2))), baseline=0.0, interactions=2)
    with pytest.raises(ValueError, match="no pairs"):
        explainer.attribute(np.ones((1, 1, 1))).plot_interactions(0)


@pytest.mark.parametrize("labels", [(-1, 1), (1, 2), (0, 1)])
def test_a_list_of_targets_may_hold_the_labels_of_a_classifier(labels):
    from sklearn.linear_model import LogisticRegression

    x = np.random.default_rng(0).normal(size=(20, 3, 1))
    side = np.where(x[:, 0, 0] > 0, 1, -1)
    y = np.where(side > 0, labels[1], labels[0])
    model = LogisticRegression().fit(x[..., 0], y)
    explainer = wx.Contributions(wx.Predictor(model, context=3), baseline=0.0)
    assert_allclose(explainer.attribute(x, target=y).output, side * model.decision_function(x[..., 0]), atol=1e-6)
    if labels == (1, 2):
        with pytest.raises(ValueError, match="labels as text"):
            explainer.attribute(x[:2], target=[1, 1])


@pytest.mark.parametrize("options, players", [({"block": 2}, 4), ({"players": [0, 0, 0, 1, 1, 1]}, 3), ({}, 8)])
def test_tables_leave_out_padding_at_the_front(options, players):
    x = np.arange(1.0, 13).reshape(2, 6, 1)
    x[1, :2] = 0
    given = {"lengths": [6, 4], "extras": {"dose": wx.PerStep(np.sin(x))}}
    explainer = wx.Contributions(values(lambda x, dose: (x + dose).sum((1, 2)))).fit(x, **given)
    why = explainer.attribute(x, **given, **options)[1]
    assert why.to_frame()["time"].tolist() == [2, 3, 4, 5] * 2
    assert len(why.by_player()) == players
    assert_allclose(why.by_player()["contribution"].sum(), why.output - why.base, atol=1e-5)
