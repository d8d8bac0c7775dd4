"""The page holds what was found, and nothing that a name could turn into markup."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from zoo import MODELS, logits, series

import winordx as wx

NAMES = ["<script>document.write('ran')</script>", '"><img src=x onerror=alert(1)>', "$\\frac{$ & co"]


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href") or name.startswith("on")]

    def handle_data(self, text):
        self.text += text


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    data = wx.datasets.from_arrays(series(10), feature_names=NAMES, ids=[f"<b>{i}" for i in range(10)])
    report = wx.explain(lambda x: x.sum(2).sigmoid(), data.train, background=data.train, show=[2, 0])
    report.to_html(path := tmp_path_factory.mktemp("report") / "report.html", notes=["<i>mine</i>"])
    return path


def check(parsed):
    assert not parsed.tags & {"script", "b", "i", "link"} and len(parsed.sources) == 5
    assert all(source.startswith("data:image/png") for source in parsed.sources)
    for words in [
        *NAMES,
        "<i>mine</i>",
        "not causes",
        "window=",
        "Value against order",
        "Episodes",
        "more than masking at",
    ]:
        assert words in parsed.text


def test_the_page(page):
    check(Parsed(page.read_text(encoding="utf-8")))


def test_the_page_in_a_browser(page, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium on the path")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--no-first-run",
        f"--user-data-dir={tmp_path}",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    shown = subprocess.run([browser, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120)
    check(Parsed(shown.stdout))


@pytest.mark.parametrize("name", ["lstm, 4 classes", "attention pooling", "context", "extras"])
def test_both_methods_explain_the_same_prediction(name):
    x, options = series(5), {}
    if name == "context":
        model = wx.Predictor(lambda x: x[:, 1, 0].sigmoid(), context=4)
    elif name == "extras":
        model, options = lambda x, gain: (gain * x[:, -1, 0]).sigmoid(), {"extras": {"gain": torch.arange(1.0, 6)}}
    else:
        model, options = logits(MODELS[name][1]()), {"at": 6}
    report = wx.explain(model, x, background=x, lengths=[14, 9, 14, 8, 14], show=[3, 1], **options)
    exp, order = report.winit, report.ordshap
    expected = exp.predictions[[3, 1], exp.at[[3, 1]], np.minimum(order.target, exp.predictions.shape[2] - 1)]
    np.testing.assert_allclose(order.predictions, expected, atol=1e-6)
    assert f"is {expected[0]:#.3g}." in report._repr_html_()
