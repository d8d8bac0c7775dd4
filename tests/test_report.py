"""The page holds what was found, and nothing that a name could turn into markup."""

import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from zoo import MODELS, logits, series

import winordx as wx

NAMES = ["<script>document.write('ran')</script>", '"><img src=x onerror=alert(1)>', "$\\frac{$ & {{ co }}"]


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags = set()
        self.sources = []
        self.text = ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href") or name.startswith("on")]

    def handle_data(self, text):
        self.text += text


def text_of(report):
    return Parsed(report._repr_html_()).text


def quick(model, **options):
    """A WinIT whose generator needs no training."""
    return wx.WinIT(model, generator="carry", **options)


def values(function, **options):
    return wx.Predictor(function, output="values", inputs="torch", **options)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    data = wx.datasets.from_arrays(series(10), feature_names=NAMES, ids=[f"<b>{i}" for i in range(10)])
    report = wx.explain(lambda x: x.sum(2).sigmoid(), data.train, background=data.train, show=[2, 0])
    path = tmp_path_factory.mktemp("report") / "report.html"
    report.to_html(path, notes=["<i>mine</i>"])
    return path


def check(parsed):
    assert not parsed.tags & {"script", "b", "i", "link"}
    assert len(parsed.sources) == 2 * 3 + 1
    assert all(source.startswith("data:image/png") for source in parsed.sources)
    assert all(name in parsed.text for name in NAMES)
    in_order = [
        "<i>mine</i>",
        "not causes",
        "The model puts the probability",
        "What mattered, and when",
        "Episodes",
        "Value against order",
        "more than masking at",
        "window=",
    ]
    places = [parsed.text.index(words) for words in in_order]
    assert places == sorted(places)


def test_the_page(page):
    html = page.read_text(encoding="utf-8")
    check(Parsed(html))
    assert html.startswith("<!DOCTYPE html>")
    assert 'class="winordx tex2jax_ignore mathjax_ignore"' in html


def test_the_page_in_a_browser(page, tmp_path):
    browser = shutil.which("chromium")
    if not browser:
        pytest.skip("needs chromium on the path")
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--no-first-run"]
    flags += [f"--user-data-dir={tmp_path}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    shown = subprocess.run([browser, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120)
    check(Parsed(shown.stdout))


@pytest.mark.parametrize("name", ["lstm, 4 classes", "attention pooling", "context", "padded context", "extras"])
def test_all_methods_explain_the_same_prediction(name):
    x = series(5)
    options = {}
    if name == "context":
        model = wx.Predictor(lambda x: x[:, 1, 0].sigmoid(), context=4)
    elif name == "padded context":
        model = wx.Predictor(lambda x: x[:, -2, 0].sigmoid(), context=10, pad="front")
    elif name == "extras":
        model = wx.Predictor(lambda x, gain: (gain * x[:, -1, 0]).sigmoid())
        options = {"extras": {"gain": torch.arange(1.0, 6)}}
    else:
        model = logits(MODELS[name][1]())
        options = {"at": 6}
    report = wx.explain(quick(model), x, background=x, lengths=[14, 9, 14, 8, 14], show=[3, 1], **options)

    exp = report.winit
    output = np.minimum(report.ordshap.target, exp.predictions.shape[2] - 1)
    expected = exp.predictions[[3, 1], exp.at[[3, 1]], output]
    assert_allclose(report.ordshap.predictions, expected, atol=1e-6)
    assert_allclose(expit(report.contributions.output), expected, atol=1e-5)
    if name == "extras":
        text = text_of(report)
        assert f"is {expected[0]:.3g}." in text
        assert "not scored: gain." in text
        assert f"adds {report.ordshap.order_effect[0]:+.3g}." in text


def test_the_fidelity_check_watches_the_explained_output():
    x = series(30)
    two_outputs = quick(values(lambda x: x[..., :2] * torch.tensor([1, 100])), target=0)
    one_output = quick(values(lambda x: x[..., 0]))
    report, expected = (wx.explain(winit, x, background=x, show=[0]) for winit in (two_outputs, one_output))
    assert_allclose(report.fidelity["prediction_change"], expected.fidelity["prediction_change"], rtol=1e-5)
    assert "do not rely" not in text_of(report)


def test_masks_static_inputs_and_codes_reach_every_method():
    rng = np.random.default_rng(0)
    x = np.stack([rng.normal(size=(20, 6)), rng.choice([1, 3, 3], (20, 6))], axis=2)
    x[0, -1, 1] = 1
    seen = rng.integers(0, 2, (20, 6)).astype(float)
    age = rng.uniform(40, 80, 20)
    wards = set()

    def model(x, seen, age):
        wards.update(x[..., 1].unique().tolist())
        return (x[..., 0] * seen).cumsum(1) + 5 * (x[..., 1] == 1) + age[:, None] / 10

    report = wx.explain(
        wx.WinIT(values(model), generator="marginal"),
        x[:4],
        extras={"seen": wx.PerStep(seen[:4]), "age": age[:4]},
        background=x,
        background_extras={"age": age},
        feature_names=["dose", "ward"],
        categorical={"ward": ["none", "cardiac", "unused", "surgical"]},
        show=[0],
    )
    why = report.contributions
    assert wards == {1, 3}
    assert_allclose(why.extras["age"], (age[0] - age.mean()) / 10, atol=1e-5)
    assert_allclose(why.signed[0, :, 0], (x[0, :, 0] - x[..., 0].mean()) * seen[0], atol=1e-5)
    assert_allclose(why.signed[0, -1, 1], 5, atol=1e-5)
    text = text_of(report)
    assert "ward = cardiac" in text
    assert "predicted value" in text
    assert "log-odds" not in text


def test_a_class_is_explained_by_its_name():
    x = series(60, 4)
    labels = np.array(["mild", "severe", "well"])[x[:, -1].argmax(1)]
    classifier = LogisticRegression().fit(x.reshape(60, -1), labels)
    winit = quick(wx.Predictor(classifier, context=4), target="severe")
    report = wx.explain(winit, x[:5], background=x, show=[1])

    expected = classifier.predict_proba(x[1].reshape(1, -1))[0, 1]
    assert_allclose([report.ordshap.predictions[0], expit(report.contributions.output[0])], expected, atol=1e-5)
    assert f"of severe is {expected:.3g}" in text_of(report)


def test_a_forecast_is_explained_for_one_horizon_and_variable():
    x = series(6, 5)
    forecaster = values(lambda x: x[:, -1:] * torch.tensor([1.0, 2, 3, 4])[:, None], context=5, per_step=False)
    with pytest.raises(ValueError, match="target="):
        wx.explain(forecaster, x, background=x)
    report = wx.explain(quick(forecaster, target=(3, 1)), x, background=x, show=[2])
    assert_allclose([report.contributions.output[0], report.ordshap.predictions[0]], 4 * x[2, -1, 1], atol=1e-5)


def test_a_forecaster_is_shown_with_its_forecast_and_a_baseline_is_used():
    x = series(6, 5) + np.float32([0, 50, 0])
    forecaster = values(lambda x: x[:, -1:, 1] + torch.arange(4.0) * x[:, -1:, 0], context=5)
    report = wx.explain(quick(forecaster, target=2), x, background=x, show=[0], baseline=[1.0, 7, 0])
    assert_allclose([report.contributions.base[0], report.ordshap.base[0]], 9)
    page = Parsed(report._repr_html_())
    assert "a forecast, beside feature 1" in page.text and len(page.sources) == 5
    assert "unfair" not in page.text and "Read this with care" not in page.text

    report = wx.explain(quick(forecaster, target=0), x, background=x, show=[0], baseline="samples")
    assert_allclose(report.contributions.base, x[:, -1, 1].mean(), rtol=1e-6)


def test_the_page_says_when_another_reference_tells_another_story():
    background = np.tile([[[0.0, 1]], [[0, 1]], [[0, 1]], [[20, 1]]], (1, 2, 1))
    x = np.array([[[0, 1], [4.0, 3]], [[0, 1], [0, 300]]])
    report = wx.explain(quick(values(lambda x: x.sum(2))), x, background=background, feature_names=["dose", "pulse"])
    _, doubtful, stable = text_of(report).split("Series ")
    assert "With another reference, dose contributes +4 instead of -1" in doubtful
    assert "did not change materially" not in doubtful
    assert "did not change materially" in stable


def test_the_page_says_when_the_model_reads_ahead():
    x = series(4, 6)
    with pytest.warns(UserWarning) as caught:
        report = wx.explain(
            quick(values(lambda x: x[..., 0].flip(1).cumsum(1).flip(1))), x, background=x, at=3, show=[0]
        )
    assert len({str(warning.message) for warning in caught}) == len(caught)
    assert_allclose(report.contributions.output, x[0, 3:, 0].sum(), atol=1e-5)
    assert "also reads steps after step 3" in text_of(report)


def test_rounding_is_not_told_as_an_effect_of_order():
    x = series(2, 4)
    report = wx.explain(quick(values(lambda x: x.sum((1, 2)))), x, background=x, show=[0])
    assert "makes no clear difference" in text_of(report)


def test_arguments_that_disagree_are_named():
    x = series(4, 6).round()
    age = {"age": np.ones(4)}
    winit = quick(values(lambda x, age=None: x.sum(2)))
    for options, message in [
        ({"target": 0}, "Give target= to the WinIT"),
        ({"background_extras": age}, "background_extras has 'age', but extras does not"),
        ({"extras": age, "background_extras": {"age": np.ones(3)}}, "In background or background_extras.*'age'"),
        ({"extras": age, "background_extras": {"age": np.ones((4, 2))}}, r"background_extras\['age'\] is"),
        ({"categorical": [0]}, "fitted with other categorical features"),
    ]:
        with pytest.raises(ValueError, match=message):
            wx.explain(winit.fit(x), x, background=x, **options)


def test_a_regression_in_the_hundreds_is_told_in_plain_numbers():
    x = np.random.default_rng(0).normal(size=(2, 5, 2))
    model = wx.Predictor(lambda x: 663 + 200 * x.cumsum(1).sum(2), output="values")
    exp = quick(model).fit(x).attribute(x, at=-1)
    order = wx.OrdShap(model, baseline=0.0).attribute(10 * x)
    for text in (
        text_of(wx.explain(model, x, background=x, show=[0])),
        repr(exp),
        Parsed(str(order.highlight(0))).text,
    ):
        assert re.search(r"\d{3}", text)
        assert not re.search(r"\de\+0\d|\d\.\.", text)
