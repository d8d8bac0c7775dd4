"""WinIT's options, its errors, and its result."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from zoo import D, H, Net, Table, distribution, gru, last_logits, logits, oracle, plain, series

import winordx as wx
from winordx.core.series import as_split


def kl(p, q):
    return (p * (p / q).log()).sum(-1)


MEASURES = {
    "pd": lambda p, q: (p - q).abs().sum(-1),
    "kl": kl,
    "js": lambda p, q: (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2,
}


@pytest.fixture
def model():
    return wx.models.GRUClassifier(D, hidden=H).eval()


@pytest.mark.parametrize("distance", MEASURES)
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("target", [None, 1])
@pytest.mark.parametrize("form", ["logits", "probs", "log_probs"])
def test_distances_for_every_form_of_output(distance, classes, target, form):
    inner = wx.models.GRUClassifier(D, hidden=H, n_classes=classes).eval()
    inner.head[3].weight.data *= 10
    finish = {
        "logits": lambda z: z,
        "probs": lambda z: z.sigmoid() if classes == 2 else z.softmax(-1),
        "log_probs": lambda z: nn.functional.logsigmoid(z) if classes == 2 else z.log_softmax(-1),
    }[form]
    model, x, generator = Net(lambda m, x: finish(m.inner(x)), inner=inner), series(2, 8), Table(8, 3, 3)

    def predict(x):
        p = distribution(last_logits(inner, x)).double()
        return p if target is None else torch.stack([p[:, target], 1 - p[:, target]], -1)

    given = logits(model) if form == "logits" else model  # the other two are recognised without a warning
    exp = wx.WinIT(given, window=3, generator=generator, samples=3, distance=distance, target=target).attribute(x)
    assert (exp.meta["output"], exp.meta["engine"]) == (form, "resume")
    expected = oracle(model, x, generator, predict, measure=MEASURES[distance])
    assert_allclose(exp.by_lag, expected, atol=min(1e-5, 0.01 * abs(expected).max()), rtol=0)


@pytest.mark.parametrize("output, target", [("values", None), ("values", 1), ("multilabel", None), ("multilabel", 2)])
def test_regression_and_independent_labels(output, target):
    model, x, generator = Net(plain, rnn=gru(), head=nn.Linear(H, 3)), series(2, 8), Table(8, 1, 3)

    def predict(x):
        z = model(x)[:, -1, slice(None) if target is None else slice(target, target + 1)]
        return z if output == "values" else torch.cat([z.sigmoid(), 1 - z.sigmoid()], -1)

    exp = wx.WinIT(wx.Predictor(model, output=output), window=3, generator=generator, target=target).attribute(x)
    assert_allclose(exp.by_lag, oracle(model, x, generator, predict), atol=1e-5, rtol=0)


@pytest.mark.parametrize("distance", MEASURES)
@pytest.mark.parametrize("squash", [False, True])
def test_a_saturated_model_gives_finite_scores(distance, squash):
    net = Net(lambda m, x: (torch.sigmoid if squash else torch.clone)(1000 * plain(m, x)), rnn=gru())
    net.head.bias.data.zero_()
    exp = wx.WinIT(net if squash else logits(net), generator="carry", distance=distance).attribute(series())
    assert np.isfinite(exp.by_lag).all() and exp.values.max() > 0.05
    assert {0.0, 1.0} <= set(exp.predictions.ravel().round(12))
    assert exp.meta["engine"] == "resume"


@pytest.mark.parametrize("aggregate", ["mean", "max"])
def test_aggregation_covers_only_predictions_that_exist(model, aggregate):
    lengths = [14, 9, 2]
    exp = wx.WinIT(model, window=5, generator=Table(14, 1, 5), aggregate=aggregate).attribute(series(), lengths=lengths)
    for s, length in enumerate(lengths):
        for a in range(length):
            expected = getattr(np, aggregate)(exp.by_lag[s, a, :, : length - a], axis=-1)
            assert_allclose(exp.values[s, a], expected, atol=1e-8)


def test_groups_by_name_or_index(model):
    x, generator = series(), Table(14, 1, 4)
    expected = oracle(model, x, generator, groups=[[0, 2], [1]])
    for groups, names in [
        ({"ends": ["a", "c"], "middle": [1]}, ("ends", "middle")),
        ([[0, -1], ["b"]], ("a + c", "b")),
    ]:
        exp = wx.WinIT(model, window=4, generator=generator, groups=groups).attribute(x, feature_names=["a", "b", "c"])
        assert exp.names == names
        assert_allclose(exp.by_lag, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("generator", ["gru", "marginal", "carry"])
def test_a_series_does_not_depend_on_its_neighbours_or_the_window(model, generator):
    x = series(6, 10)
    fitted = wx.WinIT(model, generator=generator).fit(x).generator
    winit = wx.WinIT(model, window=6, generator=fitted, samples=3)
    together = winit.attribute([x[0], x[1, :7], x[2]])
    assert_allclose(winit.attribute(torch.tensor(x[1:2, :7]).double()).by_lag[0], together.by_lag[1, :7], atol=1e-5)

    shorter = wx.WinIT(model, window=2, generator=fitted, samples=3).attribute(x[:1])
    assert_allclose(shorter.by_lag, together.by_lag[:1, ..., :2], atol=1e-6)
    reseeded = wx.WinIT(model, window=6, generator=fitted, samples=3, seed=1).attribute(x[:1])
    assert np.allclose(reseeded.values, together.values[:1], atol=1e-5) == (generator == "carry")


@pytest.mark.parametrize("generator", ["gru", "marginal", "carry"])
def test_padding_never_enters_the_fit(model, generator):
    x, lengths = series(6, 10), np.array([10, 4, 7, 10, 2, 9])
    junk = np.where((np.arange(10) < lengths[:, None])[..., None], x, np.nan)
    first, second = (wx.WinIT(model, generator=generator).fit(one, lengths=lengths).attribute(x) for one in (x, junk))
    assert_array_equal(first.values, second.values)


def test_carry_scores_a_constant_feature_only_at_step_0(model):
    x = series()
    x[..., 1] = np.array([[1], [2], [6]])
    unfitted = wx.WinIT(model, generator="carry").attribute(x)
    assert not unfitted.values[..., 1].any()
    assert not unfitted.values[:, 0].any()
    fitted = wx.WinIT(model, generator="carry").fit(x).attribute(x)
    assert fitted.values[:, 0, 1].all() and not fitted.values[:, 1:, 1].any()


def test_the_last_prediction_of_each_length(model):
    x, winit = series(), wx.WinIT(model, generator="marginal").fit(series(9))
    exp = winit.attribute([x[0], x[1, :5]], at=-1)
    assert exp.at.tolist() == [13, 4]
    assert_allclose(exp.values[1, :5], winit.attribute(x[1:2], at=4).values[0, :5], atol=1e-6)
    assert len(exp.to_frame()) == (14 + 5) * D


def test_time_first_and_channels_first_models():
    rnn, head, x, generator = nn.GRU(D, H), nn.Linear(H, 3), series(3, 3), Table(3, 1, 3)  # every size is 3
    time_first = Net(lambda m, x: (plain(m, x), None), rnn=rnn, head=head)
    channels_first = Net(lambda m, x: {"logits": plain(m, x.permute(2, 0, 1)).permute(1, 2, 0)}, rnn=rnn, head=head)
    expected = oracle(None, x, generator, lambda x: head(rnn(x.transpose(0, 1))[0][-1]).softmax(-1))
    for model, layout in [(time_first, "tbf"), (channels_first, "bft")]:
        exp = wx.WinIT(wx.Predictor(model, output="logits", layout=layout), window=3, generator=generator).attribute(x)
        assert exp.meta["engine"] == "resume"
        assert_allclose(exp.by_lag, expected, atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match="layout='tbf'"):
        wx.WinIT(logits(time_first), generator="carry").attribute(series())


def test_a_guess_comes_with_a_warning():
    with pytest.warns(UserWarning, match="as 'logits', which is a guess.*output="):
        wx.WinIT(Net(plain, rnn=gru()), generator="carry").attribute(series())
    with pytest.warns(UserWarning, match="squashed a second time"):
        wx.WinIT(logits(Net(lambda m, x: plain(m, x).sigmoid(), rnn=gru())), generator="carry").attribute(series())


def with_cell(value):
    x = series()
    x[2, 5, 1] = value
    return x


@pytest.mark.parametrize(
    "options, call, message",
    [
        ({}, {"x": series()[0]}, r"3 axes.*\(14, 3\)"),
        ({}, {"x": series()[None]}, "3 axes"),
        ({}, {"x": series()[:0]}, "empty"),
        ({}, {"x": series()[:, :0]}, "empty"),
        ({}, {"x": []}, "empty"),
        ({}, {"x": with_cell(np.nan)}, "NaN at series 2, step 5, feature 'feature 1'"),
        ({}, {"x": with_cell(-np.inf)}, "infinity at series 2, step 5"),
        ({}, {"x": series().astype(str)}, "real numbers"),
        ({}, {"x": series(features=4)}, "4 features, but fit saw 3"),
        ({}, {"x": [series()[0], series(features=2)[0]]}, "same features"),
        ({}, {"lengths": [14, 15, 3]}, "series 1 has 15"),
        ({}, {"lengths": [14, 3]}, "each of the 3 series"),
        ({}, {"feature_names": ["a", "b"]}, "2 names"),
        ({}, {"feature_names": ["a", "b", "a"]}, "'a' is repeated"),
        ({}, {"at": 14}, "at=14 is outside series 0"),
        ({}, {"at": 1.5}, "at must be a whole number"),
        ({}, {"extras": {"age": [1, 2, 3]}}, "unexpected keyword argument 'age'"),
        ({"window": 0}, {}, "window must be at least 1"),
        ({"window": 2.5}, {}, "window must be a whole number"),
        ({"samples": 0}, {}, "samples must be at least 1"),
        ({"distance": "l2"}, {}, "distance='l2' is not known"),
        ({"aggregate": "sum"}, {}, "aggregate='sum' is not known"),
        ({"engine": "fast"}, {}, "engine='fast' is not known"),
        ({"generator": "vae"}, {}, "generator='vae' is not known"),
        ({"generator": object()}, {}, "object with forecast"),
        ({"generator": Table(14, 2, 10)}, {}, "forecast must have shape"),
        ({"target": 2}, {}, "target=2 is out of range"),
        ({"groups": [[0], [3]]}, {}, "groups=3 is out of range"),
        ({"groups": [["pulse"]]}, {}, "'pulse', which is not among the features"),
        ({"groups": [0, 1]}, {}, "must be a list of one or more"),
        ({"windows": 3}, {}, "windows"),
    ],
)
def test_bad_input_names_its_cause(model, options, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wx.WinIT(model, **{"generator": "marginal", **options}).fit(series()).attribute(**{"x": series(), **call})


@pytest.mark.parametrize(
    "model, options, message",
    [
        (wx.models.GRUClassifier(D), {"generator": "gru"}, r"not fitted. Call \.fit"),
        (wx.models.GRUClassifier(D), {"generator": wx.models.GRUGenerator()}, r"not fitted. Call \.fit"),
        (wx.models.GRUClassifier(5), {}, "failed on .* 3 features"),
        (wx.Predictor(lambda x: x.sum(2), output="values"), {"distance": "kl"}, "needs probabilities"),
        (wx.Predictor(lambda x: x.sum(2), output="probs"), {}, "were read as 'probs'"),
        (logits(Net(lambda m, x: x.sum(2).sqrt())), {}, "returned NaN"),
        (logits(Net(lambda m, x: x.sum(2) + torch.rand(1))), {}, "it is random"),
        (logits(Net(lambda m, x: x[:, ::2, 0])), {}, "not one prediction a step"),
        (logits(Net(lambda m, x: {"a": x, "b": x})), {}, "select="),
        (logits(lambda x: x.std(1)), {}, "inputs="),
        ("model.pt", {}, "model must be a module"),
    ],
)
def test_a_model_that_cannot_be_explained_says_why(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wx.WinIT(model, **{"generator": "carry", **options}).attribute(series())


def test_the_result_is_frozen_and_holds_no_model(model):
    x = series()
    exp = wx.WinIT(model, generator="carry").attribute(x)
    x[:] = 0
    assert_array_equal(exp.x, series())
    assert_allclose(exp.predictions, model(torch.tensor(series())).sigmoid().detach(), atol=1e-6)
    with pytest.raises(dataclasses.FrozenInstanceError):
        exp.values = None
    with pytest.raises(TypeError, match="frozen"):
        exp.meta["engine"] = "other"
    assert not any(array.flags.writeable for array in (exp.values, exp.by_lag, exp.x, exp.lengths))
    assert b"torch" not in pickle.dumps(exp)
    assert copy.deepcopy(exp).meta == exp.meta


def test_tables_rank_by_value_and_leave_out_padding(model):
    data = wx.datasets.from_arrays(
        [*series(4), series()[0, :2]], ids=list("abcde"), feature_names=["p", "q", "r"]
    ).train
    exp = wx.WinIT(model, generator="marginal").fit(data).attribute(data)
    frame = exp.to_frame()
    assert data.lengths.min() < data.lengths.max()
    assert len(frame) == data.lengths.sum() * D and (frame["score"] < 0).any()
    expected = frame.sort_values(["series", "score"], ascending=[True, False]).groupby("series").head(7)
    assert exp.top(7).equals(expected.reset_index(drop=True))
    row = frame.iloc[17]
    assert (row["id"], row["value"]) == (data.ids[0], data.x[0, 5, 2])


@pytest.mark.parametrize("options, call", [({}, {}), ({"groups": [[0, 1], [2]]}, {}), ({"target": -1}, {"at": 3})])
def test_plots_draw_the_scores_and_keep_names_as_text(options, call, tmp_path):
    model = wx.models.GRUClassifier(D, hidden=H, n_classes=3)
    names = [r"$\oops{$", "<b>", "_x"]
    exp = wx.WinIT(model, generator="carry", **options).attribute(
        series(), lengths=[14, 6, 9], feature_names=names, **call
    )
    figures = [exp.plot(1), exp.plot_summary()] + ([] if call else [exp.plot_lags(1, feature=0)])
    assert_array_equal(figures[0].axes[-1].images[0].get_array(), exp.values[1, :6].T)
    for figure in figures:
        figure.savefig(tmp_path / "figure.png")
    with pytest.raises(ValueError, match="series=3 is out of range"):
        exp.plot(3)


def values_of(function, **options):
    return wx.Predictor(function, output="values", inputs="torch", **options)


def assert_same_scores(exp, expected):
    for name in ("values", "signed", "predictions"):
        assert_allclose(getattr(exp, name), getattr(expected, name), atol=1e-5, err_msg=name)
    assert np.abs(expected.values).max() > 1e-3


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = gru(2 * D)
        self.head = nn.Linear(H, 1)

    def forward(self, x, mask):
        return self.head(self.rnn(torch.cat([x, mask], 2))[0])


@pytest.mark.parametrize("at", [None, -1])
@pytest.mark.parametrize("removed", [None, 0])
def test_a_mask_is_like_further_features(removed, at):
    x = series()
    mask = (series(seed=1) > -0.5).astype(np.float32)
    extras = {"mask": wx.PerStep(mask, removed=removed)}
    model = TwoInputs()
    options = {"lengths": [14, 9, 5], "at": at}
    winit = wx.WinIT(logits(model), window=4, generator="marginal").fit(x, extras=extras)
    exp = winit.attribute(x, extras=extras, **options)
    assert exp.meta["engine"] == "resume"

    joined = Net(lambda m, x: m.inner(x[..., :D], x[..., D:]), inner=model)
    groups = [[feature] if removed is None else [feature, D + feature] for feature in range(D)]
    plain_winit = wx.WinIT(logits(joined), window=4, generator="marginal", groups=groups)
    plain_winit.fit(np.concatenate([x, 0 * mask], 2))
    assert_same_scores(exp, plain_winit.attribute(np.concatenate([x, mask], 2), **options))

    episode = winit.episodes(exp, extras=extras, series=0)[0]
    cells = (1, slice(episode.start, episode.end + 1), exp.feature_names.index(episode.feature))
    pair, masks = (torch.tensor(array[[0, 0]]) for array in (x, mask))
    pair[cells] = float(x[..., cells[2]].mean())
    if removed is not None:
        masks[cells] = removed
    path = -model(pair, masks)[..., 0].sigmoid().diff(dim=0)[0].detach().numpy()
    assert np.isclose(path, episode.change, atol=1e-6).any()


@pytest.mark.parametrize("pad", ["end", "front"])
def test_a_padded_model_is_like_one_that_pads_for_itself(pad):
    weights = torch.randn(6, D)

    def fixed(x):
        return (x * weights).sum((1, 2)).tanh()

    def padding(x):
        x = x[:, -6:]
        missing = 6 - x.shape[1]
        return fixed(nn.functional.pad(x, (0, 0, 0, missing) if pad == "end" else (0, 0, missing, 0), value=0.5))

    x = 0.3 * series(3, 8)
    predictors = [values_of(fixed, context=6, pad=pad, pad_value=0.5), values_of(padding)]
    exp, expected = (wx.WinIT(model, generator="carry").fit(x).attribute(x, lengths=[8, 4, 2]) for model in predictors)
    assert_same_scores(exp, expected)
    assert not exp.values[1, 4:].any()


def test_a_fixed_batch_size_changes_nothing(model):
    def five_rows(m, x):
        assert len(x) == 5
        return m.inner(x)

    fixed = wx.Predictor(Net(five_rows, inner=model), output="logits", batch_size=5)
    winit, plain_winit = (wx.WinIT(given, window=3, generator="carry") for given in (fixed, model))
    exp, expected = winit.attribute(series()), plain_winit.attribute(series())
    assert_same_scores(exp, expected)
    episodes = winit.episodes(exp)
    assert episodes and str(episodes) == str(plain_winit.episodes(expected))
    monitor = winit.monitor()
    updates = [monitor.update(step) for step in series()[0, :2]]
    assert_allclose(updates[1].importance[1], expected.by_lag[0, 1, :, 0], atol=1e-6)


def test_lengths_under_another_name():
    mean = values_of(lambda x, n: x.sum((1, 2)) / n, lengths_as="n")
    x = series()
    exp = wx.WinIT(mean, generator="carry").attribute(x, extras={"n": [14, 9, 3]})
    plain_mean = values_of(lambda x: x.sum(2).mean(1))
    assert_same_scores(exp, wx.WinIT(plain_mean, generator="carry").attribute(x, lengths=[14, 9, 3]))


def test_a_target_by_horizon_and_variable():
    weights = torch.randn(D, 4, 2)
    forecaster = values_of(lambda x: torch.einsum("bf,fhv->bhv", x.sum(1), weights), per_step=False)
    winit = wx.WinIT(forecaster, generator="carry", target=(2, 1))
    exp = winit.attribute(series(), at=-1)
    expected = wx.WinIT(values_of(lambda x: x.sum(1) @ weights[:, 2, 1]), generator="carry").attribute(series(), at=-1)
    assert_allclose(exp.signed, expected.signed, atol=1e-4)
    assert_allclose(exp.values, expected.values, atol=1e-4)
    assert (exp.meta["target"], exp.meta["target_index"]) == ((2, 1), 5)
    assert "output (2, 1)" in str(winit.episodes(exp)[0])


def test_a_target_by_name():
    model = wx.models.GRUClassifier(D, hidden=H, n_classes=3)
    data = dataclasses.replace(as_split(series()), classes=("a", "b", "c"))
    named, numbered = (wx.WinIT(model, generator="carry", target=target).attribute(data) for target in ("c", 2))
    assert_same_scores(named, numbered)
    assert (named.meta["target"], named.meta["output_name"]) == ("c", "c")


def test_one_step_of_a_bidirectional_model_draws_a_warning():
    winit = wx.WinIT(logits(Net(plain, rnn=gru(hidden=H // 2, bidirectional=True))), generator="carry")
    with pytest.warns(UserWarning, match="cuts each series after the step at=.*Contributions"):
        winit.attribute(series(), at=3)
    assert winit.attribute(series(), at=-1).values.any()
    assert (
        wx.WinIT(logits(Net(plain, rnn=gru())), generator="carry", engine="prefix")
        .attribute(series(), at=3)
        .values.any()
    )


@pytest.mark.parametrize(
    ("model", "x", "reason"),
    [
        (values_of(lambda x: x.sum(2)), np.ones((2, 5, D)), "no feature changes within a series"),
        (values_of(lambda x: 0 * x.sum(2)), series(), "replacements changed a prediction within window=10"),
        (wx.Predictor(lambda x: (x.sum(2) > 99).float(), output="probs", inputs="torch"), series(), "exactly 0 or 1"),
    ],
)
def test_an_all_zero_result_says_why(model, x, reason):
    with pytest.warns(UserWarning, match=f"Every score is 0: .*{reason}"):
        assert not wx.WinIT(model, generator="carry").attribute(x).values.any()


@pytest.mark.parametrize(("classes", "window"), [(100_000, 1), (2, 100_000)])
def test_the_check_for_room_counts_outputs_and_lags(classes, window):
    model = wx.models.GRUClassifier(1, hidden=H, n_classes=classes)
    x = np.broadcast_to(np.float32(0), (200_000, 200, 1))
    with pytest.raises(ValueError, match=r"16,00\d\.\d+ GB"):
        wx.WinIT(model, window=window, generator="carry").attribute(x)
