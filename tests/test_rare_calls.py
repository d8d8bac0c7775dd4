"""Forms of argument that the manual allows and few use, each against a plainer call or a closed form."""

import types
import warnings

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from zoo import D, series

import winordx as wx
from winordx import Contributions, Predictor

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def values(function, **options):
    return Predictor(function, output="values", **options)


TOTAL = values(lambda x: x.sum((1, 2)))


def test_a_list_of_outputs_is_explained_in_its_order():
    x = series(2, 4)
    outputs = Contributions(values(lambda x: x.sum(1)), baseline=0.0).attribute_outputs(x, [2, 0])
    assert outputs.targets == (2, 0)
    for feature in outputs.targets:
        assert_allclose(outputs.of(feature).signed, x * (np.arange(D) == feature), atol=1e-6)
    with pytest.raises(ValueError, match=r"outputs.of\(2\).summary"):
        outputs.summary()


def test_many_small_games_that_share_batches_keep_their_own_answers():
    x = series(150, 2)
    model = values(lambda x: x[:, 0].prod(1) + x[:, 1].sum(1))
    why = Contributions(model, baseline=0.0).attribute(np.pad(x, [(0, 0), (0, 30), (0, 0)]), lengths=[32] * 150)
    assert why.meta["estimator"] == "exact"
    assert_allclose(why.signed[:, 0], x[:, 0].prod(1, keepdims=True).repeat(D, 1) / D, atol=1e-5)
    assert_allclose(why.signed[:, 1], x[:, 1], atol=1e-5)


def test_labels_may_be_a_list_for_each_series_or_flat_for_tokens():
    ragged = [np.array([[1.0], [2], [4]]), np.array([[8.0], [16]])]
    table = Contributions(TOTAL, baseline=0.0).attribute(ragged, players=[list("aba"), list("bb")]).by_player()
    assert table[["series", "player", "contribution"]].values.tolist() == [[0, "a", 5], [0, "b", 2], [1, "b", 24]]
    with pytest.raises(ValueError, match="not one for each of its steps"):
        Contributions(TOTAL, baseline=0.0).attribute(ragged, players=[list("ab"), list("bbb")])

    tokens, labels = np.array([[1, 2, 4], [8, 16, 32]]), np.array([list("aba"), list("bba")])
    why = Contributions(values(lambda x: x.sum(1) * 1.0), baseline=0).attribute(tokens, players=labels)
    assert why.by_player()["contribution"].tolist() == [5, 2, 32, 24]


def test_times_may_be_a_list_for_each_series():
    x, times = series(2, 4), [[0, 0, 1, 2], [3, 5, 5]]
    explainer = wx.OrdShap(values(lambda x: x.cumsum(1).square().sum((1, 2))), baseline=0.0)
    together = explainer.attribute([x[0], x[1, :3]], times=times)
    for row, own in enumerate(times):
        alone = explainer.attribute(x[[row], : len(own)], times=own)
        assert_allclose(together.position[row, : len(own)], alone.position[0], atol=1e-5)
    assert together.players["place"].tolist() == [0, 0, 1, 2, 0, 1, 1]


def test_a_counterfactual_keeps_the_padding_of_a_fixed_window():
    model = values(lambda x: x.sum((1, 2)), context=4, pad="end", pad_value=-1.0)
    explainer = Contributions(model, baseline=0.0)
    why = explainer.attribute([np.array([[3.0], [5]])])
    assert (why.base[0], why.output[0]) == (-2, 6)
    assert explainer.counterfactual(why, to=2.0)["output"].tolist() == [1]


def test_versus_alone_explains_the_other_class_of_a_binary_model():
    x = series(1, 2)
    why = Contributions(Predictor(TOTAL.model, output="logits"), baseline=0.0, versus=1).attribute(x)
    assert why.target[0] == 0
    assert_allclose(why.signed, -x, atol=1e-6)


def test_a_model_that_has_no_answer_for_a_flat_series_gets_real_references():
    train, x = series(6, 3, seed=1), series(1, 3)
    spread = values(lambda x: 1 / x[..., 0].std(1), inputs="torch")
    why = Contributions(spread, groups=[[0]]).fit(train).attribute(x, block=3)
    assert why.reference[0] == "samples"
    assert_allclose(why.base[0], (1 / train[..., 0].std(1, ddof=1)).mean(), rtol=1e-5)
    assert "with these groups taken from 6 training series" in why.sentence(0)


def test_a_gap_in_a_training_series_takes_the_mean_where_it_is_the_reference():
    train = np.array([[[1.0], [np.nan]], [[2.0], [6.0]]])
    model = values(lambda x: x.nan_to_num(100).sum((1, 2)), inputs="torch")
    why = Contributions(model, baseline="samples").fit(train).attribute(np.array([[[5.0], [7.0]]]))
    assert_allclose(why.signed.ravel(), [5 - (1 + 2) / 2, 7 - (3 + 6) / 2])


def test_select_names_an_attribute():
    def answer(x):
        return types.SimpleNamespace(risk=x.sum((1, 2)), other=x.mean((1, 2)))

    x = series(1, 2)
    assert_allclose(Contributions(values(answer, select="risk"), baseline=0.0).attribute(x).signed, x, atol=1e-6)
    with pytest.raises(ValueError, match="select='risky' is not in the SimpleNamespace"):
        Contributions(values(answer, select="risky"), baseline=0.0).attribute(x)


def test_a_users_generator_is_fitted_on_the_real_steps():
    class Mean:
        def fit(self, x, lengths):
            self.mean = np.concatenate([steps[:length] for steps, length in zip(x, lengths)]).mean(0)

        def forecast(self, x, starts, steps, noise=None):
            return x.new_tensor(self.mean).expand(len(x), len(starts), 1, steps, -1)

    model, train, x = wx.models.GRUClassifier(D, hidden=4), series(4, 6, seed=1), series(2, 6)
    own, builtin = (
        wx.WinIT(model, window=3, generator=generator).fit(train, lengths=[6, 2, 4, 6]).attribute(x)
        for generator in (Mean(), "marginal")
    )
    assert_allclose(own.values, builtin.values, atol=1e-6)


def test_a_warning_from_the_workers_is_said_once():
    explainer = Contributions(values(lambda x: x.sum((1, 2)) * 0), baseline=0.0)
    with warnings.catch_warnings(record=True, action="always") as caught, joblib.parallel_config("loky"):
        explainer.attribute(series(8, 2), n_jobs=2)
    assert sum("Every contribution is 0" in str(warning.message) for warning in caught) == 1


def test_a_model_of_tokens_is_sent_from_winit_to_the_methods_that_take_them():
    model = nn.Sequential(nn.Embedding(5, 2), nn.Flatten(2), nn.Linear(2, 1))
    with pytest.raises(ValueError, match="Explain tokens with OrdShap or Contributions"):
        wx.WinIT(Predictor(model, output="logits"), generator="carry").attribute(np.ones((2, 4, 1), int))


def test_a_masked_array_is_missing_where_it_is_masked():
    x = np.ma.masked_greater(np.array([[[1.0], [99], [3]]]), 50)
    why = Contributions(values(lambda x: x.nan_to_num().sum((1, 2)), inputs="torch"), baseline=0.0).attribute(x)
    assert why.signed.ravel().tolist() == [1, 0, 3]


def test_a_twelve_hour_clock_is_put_in_order():
    df = pd.DataFrame({"time": ["1:00 PM", "12:30 PM", "11:00 AM", "10:00 am"], "pulse": [4, 3, 2, 1]})
    with warnings.catch_warnings(action="ignore"):  # the steps are uneven
        data = wx.datasets.from_frame(df, time="time", test_fraction=None).test
    assert data.x.ravel().tolist() == [1, 2, 3, 4]
    assert (data.times[0] / np.timedelta64(1, "h")).tolist() == [10, 11, 12.5, 13]


def test_dependence_on_a_category_shows_its_names():
    x = np.repeat(np.array([0.0, 1, 2, 1])[:, None, None], 2, 1)
    explainer = Contributions(TOTAL, baseline="mean").fit(x, categorical={0: ["low", "mid", "high"]})
    figure = explainer.attribute(x).plot_dependence(0)
    (ax,) = figure.axes
    assert [label.get_text() for label in ax.get_xticklabels()] == ["low", "mid", "high"]
    heights = np.concatenate([dots.get_offsets()[:, 1] for dots in ax.collections])
    assert sorted(heights) == [-2, 0, 0, 2]


def test_a_group_of_one_hot_features_is_told_by_its_letter():
    x = np.zeros((1, 3, 4))
    x[0, range(3), [2, 0, 0]] = 1
    model = values(lambda x: x @ torch.tensor([0.0, 0, 5, 0], dtype=x.dtype) @ torch.ones(3, dtype=x.dtype), context=3)
    explainer = Contributions(model, baseline=0.0, groups={"ward": [0, 1, 2]})
    why = explainer.attribute(x + np.array([0, 0, 0, 0.5]), feature_names=["home", "medical", "surgical", "dose"])
    assert "ward = surgical (step 0)" in why.sentence(0)


def test_a_forecast_in_other_units_than_its_history_gets_an_axis_of_its_own():
    df = pd.DataFrame({"t": range(8), "load": 100.0 + np.arange(8) ** 2})
    data = wx.datasets.from_frame(df, time="t", standardise=True, test_fraction=None).test
    why = Contributions(values(lambda x: x[:, -3:, 0]), baseline=0.0, target=1).attribute(data)
    (twin,) = [ax for ax in why.plot_forecast(0).axes if ax.get_ylabel() == "forecast"]
    assert_allclose(twin.lines[0].get_ydata(), data.x[0, -3:, 0])


def test_a_function_of_items_that_runs_out_of_memory_is_not_asked_all_over_again():
    asked = []

    def judge(lists):
        asked.append(lists)
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(torch.cuda.OutOfMemoryError):
        wx.ordshap.explain_items(judge, [1, 2, 3])
    assert len(asked) == 1


def test_a_users_baseline_may_have_a_setting_called_engine(tmp_path):
    class Mine(wx.baselines.Jump):
        def __init__(self, model):
            super().__init__(model)
            self.settings["engine"] = "fast"

    x = series(4, 3)
    assert_allclose(Mine(TOTAL).attribute(x, out=tmp_path).values[:, 1:], np.abs(np.diff(x, axis=1)), atol=1e-6)
