"""What a user sees in a notebook. A real kernel runs the cells, since `nbdev-test` shows figures that Jupyter loses."""

import os
import re
from html import escape

import nbformat
import pytest
from nbclient import NotebookClient

import winordx as wx
from winordx.contributions.result import ContributionExplanation

NAME = "<b>from $5 to $9</b>"
SETUP = f"""
import sys
import numpy as np
import pandas as pd
import winordx as wx

x = np.random.default_rng(0).normal(size=(10, 6, 2))
data = wx.datasets.from_arrays(x, feature_names=[{NAME!r}, "pulse"])
model = wx.Predictor(lambda x: x.cumsum(1).sum(2), output="logits")
winit = wx.WinIT(model, generator="carry", window=2)
exp = winit.attribute(data.train)
order = wx.OrdShap(model, baseline=0.0).attribute(data.train[:2], block=3, per_feature=True)
moved = wx.OrdShap(model, baseline=0.0, moves=True, interactions=3).attribute(data.train[:1], block=2)
why = wx.Contributions(model, baseline=0.0, interactions=3).attribute(data.train[:2])
forecaster = wx.Predictor(lambda x: 2 * x[:, -3:], output="values", per_step=False)
forecast = wx.Contributions(forecaster, baseline=0.0, target=(0, 0)).attribute(data.train[:1])
outputs = wx.Contributions(forecaster, baseline=0.0).attribute_outputs(data.train[:1])
load = pd.DataFrame(dict(zone="north", time=range(60), load=x[..., 0].ravel()))
forecasts = wx.Forecasts(lambda x: x[:, -2:, 0], load, id="zone", time="time", value="load", context=4, horizon=2)
backtest = forecasts.backtest([40, 45, 50], ahead=1, progress=False)
counter = wx.Predictor(lambda tokens: (tokens == 2).sum(1), output="values")
events = wx.Contributions(counter, baseline=0).attribute(np.array([[1, 2, 3, 2]]))
episodes = winit.episodes(exp)
table = wx.evaluate(model, data.train, dict(WinIT=exp), k=2, strategies=["std"])
assert "matplotlib.pyplot" not in sys.modules  # so that the first plot is what starts the backend
"""
PLOTS = [
    "exp.plot()",
    "exp.plot_lags()",
    "exp.plot_summary()",
    "order.plot()",
    "order.plot_gamma()",
    "order.plot_places()",
    "order.plot_scatter()",
    "order.plot_summary()",
    "moved.plot_moves(0)",
    "moved.plot_interactions(0)",
    "why.waterfall()",
    "why.plot()",
    "why.plot_interactions()",
    "why.plot_beeswarm()",
    "why.plot_dependence('pulse')",
    "backtest.plot_backtest('north')",
    "outputs.plot()",
    "events.plot_timeline(0)",
    "forecast.plot_forecast()",
    "wx.evaluation.plot(table)",
]
ONE_FIGURE = [
    *PLOTS,
    "exp.plot_lags();",
    "order.plot();",
    "figure = exp.plot_lags()",
    "display(exp.plot_lags())",
    "import matplotlib.pyplot as plt\nplt.plot([1, 2]);",
]
SETTINGS = """
plt.rcParams["axes.grid"] = True
before = dict(plt.rcParams)
plt.close(exp.plot_lags())
print(plt.isinteractive(), dict(plt.rcParams) == before, plt.rcParams["axes.spines.top"], plt.get_fignums())
"""
CARDS = ["exp", "order", "why", "episodes", "data", "data.train"]
REPORT = "wx.explain(winit, data.train, background=data.train, show=[0], progress=False)"


@pytest.fixture(scope="module")
def outputs():
    """The outputs of each cell, by its source."""
    sources = [SETUP, *ONE_FIGURE, SETTINGS, *CARDS, REPORT, "table"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    NotebookClient(notebook, kernel_name="python3", timeout=600, startup_timeout=300).execute(env=environment)
    return {cell.source: cell.outputs for cell in notebook.cells}


def shown(outputs, kind):
    return [output.data[kind] for output in outputs if kind in output.get("data", {})]


@pytest.mark.parametrize("source", ONE_FIGURE)
def test_a_figure_shows_exactly_once(outputs, source):
    assert len(shown(outputs[source], "image/png")) == 1
    assert len(outputs[source]) == 1


def test_every_plot_is_among_those_tried():
    tried = set(re.findall(r"\.(\w+)\(", " ".join(PLOTS)))
    for kind in (wx.Explanation, wx.OrderExplanation, ContributionExplanation):
        assert {method for method in dir(kind) if method.startswith("plot")} <= tried


def test_a_plot_leaves_the_settings_alone(outputs):
    (printed,) = outputs[SETTINGS]
    assert printed.text == "True True True []\n"


@pytest.mark.parametrize("source", CARDS)
def test_a_card_is_compact_and_keeps_text_as_text(outputs, source):
    (html,) = shown(outputs[source], "text/html")
    assert escape(NAME) in html
    assert NAME not in html
    assert re.match(r'<div class="[^"]*tex2jax_ignore mathjax_ignore', html)
    assert html.count("<tr>") <= 6
    assert len(html) < 5000


def test_the_report_shows_its_whole_page_and_no_loose_figure(outputs):
    (html,) = shown(outputs[REPORT], "text/html")
    assert html.count("<img") >= 3
    assert "Fidelity check" in html
    assert not shown(outputs[REPORT], "image/png")


def test_evaluate_shows_as_a_data_frame(outputs):
    (html,) = shown(outputs["table"], "text/html")
    assert 'class="dataframe"' in html
