"""Tables of events, and tokens in the explainers, their results, the report and the command."""

import html
from dataclasses import replace
from itertools import permutations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import winordx as wx
from winordx.cli import main
from winordx.datasets import from_events
from winordx.tables.events import bin_edges, bin_names, edges_in

COLUMNS = {"id": "case", "time": "day", "code": "what"}
ODD_CODES = ["=1+1", "<script>x</script>", "NA", "007", r"$\oops$", "removed"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def log(codes=("order", "pay", "ship", "return"), cases=20, seed=0):
    """Rows in no order, with ties in time. Only the second code has values, and the label says if the last occurs."""
    rng = np.random.default_rng(seed)
    case = np.repeat(np.arange(cases), rng.integers(2, 6, cases))
    df = pd.DataFrame({"case": case, "day": rng.integers(4, size=len(case)), "what": rng.choice(codes, len(case))})
    df["sum"] = np.where(df["what"] == codes[1], rng.lognormal(3, size=len(df)), np.nan)
    df["late"] = (df["what"] == codes[-1]).groupby(case).transform("max").astype(int)
    df["size"] = case % 3 * 1.5
    return df.sample(frac=1, random_state=seed)


def names(split, series):
    return [split.vocabulary[token] for token in split.x[series, : split.lengths[series], 0]]


def values(function):
    return wx.Predictor(function, output="values", inputs="numpy")


def additive(vocabulary):
    effects = np.arange(len(vocabulary)) * (-1.0) ** np.arange(len(vocabulary))
    return effects, values(lambda x: effects[x].sum((1, 2)))


def tick_labels(figure):
    figure.canvas.draw()
    return [label.get_text().replace(r"\$", "$") for label in figure.axes[0].get_yticklabels()]


class Flat(nn.Module):
    """Takes (series, time) only."""

    def __init__(self, tokens):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.rnn, self.head = nn.Embedding(tokens, 4), nn.GRU(4, 4, batch_first=True), nn.Linear(4, 1)

    def forward(self, tokens):
        return self.head(self.rnn(self.embedding(tokens))[0][:, -1])


@pytest.mark.parametrize("seed", range(3))
def test_every_row_is_one_token_in_the_order_of_time(seed):
    df = log(ODD_CODES, seed=seed)
    data = from_events(df, **COLUMNS, label="late", static=["size"], seed=seed)
    assert sorted([*data.train.ids, *data.test.ids]) == list(range(20)) and len(data.test) == 4
    for part in (data.train, data.test):
        assert not part.x[~part.real].any() and part.x[part.real].all()
        for series, case in enumerate(part.ids):
            rows = df[df["case"] == case].sort_values("day", kind="stable")
            assert names(part, series) == rows["what"].tolist()
            assert part.times[series, : len(rows)].tolist() == rows["day"].tolist()
            assert (part.y[series], part.static["size"][series]) == tuple(rows[["late", "size"]].iloc[0])


def test_values_are_binned_on_the_training_part_only():
    df = log(cases=100)
    data = from_events(df, **COLUMNS, value="sum")
    is_test = df["case"].isin(data.test.ids)
    wild = from_events(df.assign(sum=df["sum"].mask(is_test, df["sum"] * 1e6)), **COLUMNS, value="sum")
    assert wild.train.vocabulary == data.train.vocabulary
    assert_array_equal(wild.train.x, data.train.x)
    paid = [token for token, name in enumerate(data.train.vocabulary) if name.startswith("pay")]
    assert set(wild.test.x.ravel()) & set(paid) == {paid[-1]}
    sums = df[~is_test].sort_values(["case", "day"], kind="stable")["sum"].dropna()
    tokens = data.train.x[np.isin(data.train.x, paid)]
    assert_array_equal(tokens - paid[0], np.digitize(sums, sums.quantile([0.25, 0.5, 0.75])))


@pytest.mark.parametrize("seed", range(20))
def test_no_bin_is_empty_and_the_names_give_the_edges_back(seed):
    rng = np.random.default_rng(seed)
    numbers = rng.normal(size=30).round(seed % 3) * 10.0 ** rng.integers(-20, 20)
    edges = bin_edges(numbers, 2 + seed % 5)
    assert set(np.digitize(numbers, edges)) == set(range(len(edges) + 1))
    assert edges_in(bin_names("2 or over", edges)) == {"2 or over": edges}


def test_words_declared_codes_and_a_given_vocabulary():
    df = pd.DataFrame({"case": 1, "day": range(5), "what": list("aabbc"), "sum": ["1,5", "", "404", "x", "none"]})
    options = COLUMNS | {"value": "sum", "test_fraction": None}
    with pytest.raises(ValueError, match="holds 'x' at row 3, where other rows of 'b' hold numbers"):
        from_events(df, **options)
    assert names(from_events(df, **options, categorical=["b"]).test, 0) == ["a", "a", "b: 404", "b: x", "c: none"]

    whole = from_events(log(), **options).test
    part = from_events(log().query("case == 3"), **options, vocabulary=whole.vocabulary).test
    assert_array_equal(part.x[0], whole.x[3, : whole.lengths[3]])


@pytest.mark.parametrize(
    "change, options, message",
    [
        ({}, {"code": "kind"}, "code: the table has no columns named 'kind'"),
        ({}, {"value": "what"}, "must be different columns"),
        ({}, {"bins": 3}, "bins= divides the numbers in value="),
        ({}, {"value": "sum", "bins": 0}, "bins must be at least 1"),
        ({}, {"categorical": ["pay"]}, "categorical names 'pay'"),
        ({}, {"vocabulary": ["none", "order", "pay", "ship"]}, "unknown code: vocabulary= has no token 'return'"),
        ({}, {"static": ["sum"]}, "'sum' is not static"),
        ({"what": None}, {}, "where a code is needed"),
        ({"what": "(removed)"}, {}, "would both be called"),
        ({"sum": np.inf}, {"value": "sum"}, "not finite"),
        ({"sum": np.nan}, {"value": "sum"}, "'sum' is empty"),
    ],
)
def test_a_bad_table_is_refused(change, options, message):
    with pytest.raises(ValueError, match=message):
        from_events(log().assign(**change), **COLUMNS | options)


@pytest.mark.parametrize("method", [wx.Contributions, wx.OrdShap])
def test_an_unknown_code_is_refused(method):
    data = from_events(log(), **COLUMNS)
    explainer = method(additive(data.train.vocabulary)[1]).fit(data.train)
    with pytest.raises(ValueError, match="unknown code 9 in series 0"):
        explainer.attribute(np.array([[[1], [9]]]))
    with pytest.raises(ValueError, match="its token 1 is 'cancel', which was an unknown code"):
        explainer.attribute(from_events(log(["cancel", "pay"]), **COLUMNS).test)
    with pytest.raises(ValueError, match="baseline holds an unknown code"):
        method(explainer.predictor, baseline=5).attribute(data.test)
    with pytest.raises(ValueError, match="unknown code 'token 7': the model knows the tokens 0 to 4"):
        method(wx.Predictor(Flat(5), output="logits"), baseline=0).attribute(np.array([[1, 2]] * 9 + [[1, 7]]))


def test_contributions_name_every_token(tmp_path):
    data = from_events(log(ODD_CODES), **COLUMNS, test_fraction=None).test
    effects, model = additive(data.vocabulary)
    wx.Contributions(model).attribute(data).save(tmp_path / "why.wx")
    why = wx.load(tmp_path / "why.wx")
    assert_allclose(why.signed, effects[data.x], atol=1e-12)
    assert "with every event removed" in why.sentence(0)

    events = [name for series in range(len(data)) for name in names(data, series)]
    times = data.times[data.real]
    assert why.by_player()["player"].tolist() == [f"{name}, time {time}" for name, time in zip(events, times)]
    assert set(why.summary()["feature"]) == set(ODD_CODES)
    assert set(tick_labels(why.plot_summary())) == set(tick_labels(why.plot_beeswarm())) == set(ODD_CODES)
    assert set(tick_labels(why.plot(3))) == set(why.stretches(3)["value"].dropna()) == set(names(data, 3))
    assert set(tick_labels(why.plot(3, signed=False))) <= set(names(data, 3))
    why.to_csv(tmp_path / "why.csv")
    written = pd.read_csv(tmp_path / "why.csv", dtype=str, keep_default_na=False)["event"]
    assert written.tolist() == [name.replace("=", "'=") for name in events]
    assert " ".join(names(data, 3)[:2]) in wx.Contributions(model).attribute(data[3], block=2).by_player()["player"][0]


@pytest.mark.parametrize("players, column", [("codes", "what"), ("times", "day")])
def test_events_that_share_a_code_or_a_time_are_one_player(players, column):
    df = log().query("case == 0")
    df = df.assign(day=pd.Timestamp("2024-01-01") + df["day"] * pd.Timedelta("1ms"))
    data = from_events(df, **COLUMNS, test_fraction=None).test
    effects, model = additive(data.vocabulary)
    why = wx.Contributions(model).attribute(data, players=players)
    expected = df["what"].map(dict(zip(data.vocabulary, effects))).groupby(df[column].map(str)).sum()
    assert why.by_player().set_index("player")["contribution"].to_dict() == pytest.approx(expected.to_dict())


@pytest.mark.parametrize("start", [0, pd.Timedelta(0), pd.Timestamp("2024-01-01", tz="Europe/Berlin")])
def test_the_timeline_has_every_event_at_its_time(start):
    unit = 1 if start == 0 else pd.Timedelta(days=1)
    df = pd.DataFrame({"case": 1, "day": [start + day * unit for day in (0, 1, 1, 9)], "what": list("adcb")})
    data = from_events(df, **COLUMNS, test_fraction=None).test
    figure = wx.Contributions(additive(data.vocabulary)[1]).attribute(data).plot_timeline(0, codes=2)
    assert tick_labels(figure) == ["d", "c", "2 other codes"]
    up, down, _ = (marks.get_offsets().data for marks in figure.axes[0].collections)
    origin = [down[-1, 0], 0]
    assert ((up - origin).tolist(), (down - origin).tolist()) == ([[1, 0], [9, 2]], [[1, 1], [0, 2]])


def test_a_timeline_needs_events():
    why = wx.Contributions(values(lambda x: x.sum((1, 2))), baseline=0.0).attribute(np.full((1, 3, 2), 0.5))
    with pytest.raises(ValueError, match="needs one event at each step"):
        why.plot_timeline(0)


def test_events_at_one_time_move_together():
    df = pd.DataFrame({"case": 1, "day": [0, 1, 1, 2], "what": list("abcd")})
    data = from_events(df, **COLUMNS, test_fraction=None).test
    seen = set()

    def model(x):
        seen.update(tuple(row) for row in x[..., 0].tolist() if len(row) == 4 and all(row))
        return x[..., 0] @ np.arange(x.shape[1], dtype=float)

    order = wx.OrdShap(values(model), moves=True).fit(data).attribute(data)
    assert order.players[["label", "place"]].values.tolist() == [["a", 0], ["b", 1], ["c", 1], ["d", 2]]
    assert {sum(units, ()) for units in permutations([(1,), (2, 3), (4,)])} <= seen
    assert order.moves[0, 1, 0] == order.moves[0, 2, 0] == model(np.array([[[2], [3], [1], [4]]]))
    assert order.meta["baseline"] == "removed"


@pytest.mark.parametrize(
    "stamps, belongs_to, stays",
    [
        ([0, 1, 1, 7], None, True),
        ([0, 1, 1, 7], "events", False),
        ([0, 2, 1, 7], None, False),
        ([0, 2, 1, 7], "places", True),
        ([7, 2, 1, 0], None, False),
        ([0, 0, 1, 1], None, False),
        ([0, 0, 1, 1], "places", True),
    ],
)
def test_stamps_stay_with_the_places(stamps, belongs_to, stays):
    x = np.array([[[3.0], [1], [-1], [2], [0]]])
    model = values(lambda x, stamps: (x[..., 0] * stamps).sum(1))
    extras = {"stamps": wx.PerStep(np.array([[*stamps, 0]], np.uint8), belongs_to=belongs_to)}
    order = wx.OrdShap(model, baseline=0.0).attribute(x, lengths=[4], extras=extras)
    assert_allclose(order.position[0], x[0, :4, 0] * np.polyfit(range(4), stamps, 1)[0] * stays, atol=1e-12)
    assert ("stamps stayed with the places" in repr(order)) == ("stayed" in order.meta) == stays


def test_stamps_stay_under_gradients_too():
    rng = np.random.default_rng(0)
    x, stamps = rng.normal(size=(1, 40, 1)), rng.uniform(size=(1, 40)).cumsum(1)
    model = wx.Predictor(lambda x, stamps: (x[..., 0] * stamps).sum(1), output="values", inputs="torch")
    order = wx.OrdShap(model, baseline=0.0, method="gradients").attribute(x, extras={"stamps": wx.PerStep(stamps)})
    assert_allclose(order.position, x[..., 0] * np.polyfit(range(40), stamps[0], 1)[0], rtol=0.05)


def test_several_outputs_are_drawn_by_code():
    data = from_events(log(), **COLUMNS)
    model = values(lambda x: x.sum(1) * np.array([1.0, 2]))
    outputs = wx.Contributions(model).fit(data.train).attribute_outputs(data.test.x[:1, : data.test.lengths[0]])
    assert {label.get_text() for label in outputs.plot(0).axes[0].get_xticklabels()} == set(names(data.test, 0))


def test_each_series_decides_for_itself_and_a_folder_knows_what_was_said(tmp_path):
    explainer = wx.OrdShap(values(lambda x, t: (x[..., 0] * t).sum(1)), baseline=0.0)
    x, stamps = np.full((2, 3, 1), 2.0), np.array([[0.0, 2, 4], [2, 0, 4]])
    order = explainer.attribute(x, extras={"t": wx.PerStep(stamps)}, out=tmp_path)
    assert_allclose(order.position, [[4] * 3, [0] * 3], atol=1e-12)
    assert "in 1 series" in repr(order) and "stayed" not in repr(order[1])
    with pytest.raises(ValueError, match="what was fitted"):
        explainer.attribute(x, extras={"t": wx.PerStep(stamps, belongs_to="events")}, out=tmp_path)
    with pytest.raises(ValueError, match="belongs_to='time' is not known"):
        wx.PerStep(stamps, belongs_to="time")


def test_one_hot_letters_are_the_players():
    rng = np.random.default_rng(0)
    table, letters = rng.normal(size=(4, 4, 4, 4)), rng.integers(4, size=(9, 4))
    model = values(lambda x: np.einsum("abcd,na,nb,nc,nd->n", table, *x.swapaxes(0, 1)))
    one_hot = wx.datasets.Split(
        np.eye(4)[letters], lengths=np.full(9, 4), feature_names=tuple("ACGT"), ids=np.arange(9)
    )
    explainer = wx.Contributions(replace(model, context=4), baseline=0.25).fit(one_hot)
    why = explainer.attribute(one_hot[:2])
    by_step = explainer.attribute(one_hot[:2], players=range(4)).by_player()["contribution"].to_numpy()
    assert_allclose(why.signed, one_hot.x[:2] * by_step.reshape(2, 4, 1), atol=1e-12)
    spelled = ["ACGT"[letter] for letter in letters[0]]
    assert why[0].by_player()["player"].tolist() == [f"{name}, step {step}" for step, name in enumerate(spelled)]
    assert why.to_frame()["player"][:8].tolist() == why.by_player()["player"][:2].repeat(4).tolist()
    assert set(tick_labels(why.plot_timeline(0))) == set(spelled)
    assert set(explainer.attribute(one_hot[0], players="codes").by_player()["player"]) == set(spelled)
    removed = explainer.counterfactual(why, to=(why.base[0] + why.output[0]) / 2)["player"]
    assert len(removed) and set(removed) <= set(why[0].by_player()["player"])
    assert wx.OrdShap(explainer.predictor, baseline=0.25).attribute(one_hot[0]).players["label"].tolist() == spelled


def test_the_report_on_events():
    data = from_events(log(ODD_CODES), **COLUMNS, label="late")
    module = Flat(len(data.train.vocabulary))
    report = wx.explain(wx.Predictor(module, output="logits"), data.test, background=data.train, show=[2])
    tokens = torch.tensor(data.test.x[2, : data.test.lengths[2]].T)
    assert_allclose(report.contributions.output, module(tokens).item(), atol=1e-5)
    assert_allclose(report.contributions.base, module(0 * tokens).item(), atol=1e-5)
    assert report.ordshap.players["label"].tolist() == names(data.test, 2)
    page = report._repr_html_()
    assert all(html.escape(name) in page for name in names(data.test, 2))
    assert "timeline" in page and "<script>" not in page and "WinIT" not in page
    with pytest.raises(AttributeError, match="this report is on tokens"):
        report.winit  # noqa: B018


@pytest.mark.parametrize("baseline", [None, 0])
def test_the_report_on_bare_tokens_keeps_their_shape_and_invents_none(baseline):
    tokens = np.random.default_rng(0).integers(1, 5, size=(12, 3))
    seen = set()

    def model(x):
        seen.update(x.ravel().tolist())
        return (x * np.arange(1.0, x.shape[1] + 1)).sum(1)

    report = wx.explain(values(model), tokens[:4], background=tokens, show=[3], baseline=baseline)
    assert report.contributions.output == report.ordshap.predictions == tokens[3] @ [1, 2, 3]
    assert report.ordshap.ids == [3] and (0 in seen) == (baseline == 0)
    assert f"token {tokens[3, 0]}, step 0" in report._repr_html_()


def test_the_command_explains_events(tmp_path, capsys):
    df = log(ODD_CODES, cases=40)
    df.to_csv(tmp_path / "log.csv", index=False)
    command = f"explain {tmp_path}/log.csv --id case --time day --label late --event what --out {tmp_path}".split()
    assert main([*command, "--step", "1"]) == main([*command, "--bins", "2"]) == 2
    assert "--step has no use" in capsys.readouterr().err
    assert main([*command, "--value", "sum", "--bins", "2", "--static", "size"]) == 0

    why, model = wx.load(tmp_path / "explanation.wx"), wx.load(tmp_path / "model.wx")
    assert why.summary()["feature"][0] == "removed"
    size = torch.tensor(why.extra_values["size"][:1])
    assert_allclose(model(torch.tensor(why.x[:1]), size=size)[0, why.at[0]].item(), why.output[0], atol=1e-4)
    scores = pd.read_csv(tmp_path / "scores.csv", dtype=str, keep_default_na=False)
    assert (scores["event"] != "").sum() == len(df) and {"NA", "007", "'=1+1"} <= set(scores["event"])
    assert "<script>" not in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("takes_last_axis", [False, True])
def test_a_last_axis_is_not_broadcast_against_a_models_places(takes_last_axis):
    class Placed(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.places = nn.Embedding(9, 4), nn.Embedding(50, 4)

        def forward(self, x):
            x = x[..., 0] if takes_last_axis else x
            states = (self.tokens(x) * self.places(torch.arange(x.shape[1]))).tanh()
            return (states.cumsum(1) if takes_last_axis else states.mean(1)).sum(-1)

    network, test = Placed(), from_events(log(), **COLUMNS).test[:1]
    why = wx.Contributions(wx.Predictor(network, output="values"), baseline=0).attribute(test)
    x = torch.tensor(test.x[:, : test.lengths[0]])
    assert_allclose(why.output, network(x if takes_last_axis else x[..., 0]).detach().flatten()[-1], atol=1e-6)
