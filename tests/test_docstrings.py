"""Every public name has a docstring with an example that runs, and every argument has its comment."""

import doctest
import inspect

import numpy as np
import pandas as pd
import pytest
import torch
from fastcore.docments import docments

import winordx as wx
from winordx.contributions.result import ContributionExplanation, OutputContributions
from winordx.report import Report
from winordx.winit.episodes import Episode, Episodes
from winordx.winit.monitor import Monitor, Update

PACKAGES = [wx, wx.baselines, wx.datasets, wx.evaluation, wx.models, wx.players, wx.ordshap]
RETURNED = [ContributionExplanation, OutputContributions, Report, Episode, Episodes, Monitor, Update]
PUBLIC = {thing.__name__: thing for thing in RETURNED} | {
    f"{package.__name__}.{name}": thing
    for package in PACKAGES
    for name in package.__all__
    if callable(thing := getattr(package, name))
}
NOT_BUILT_BY_HAND = [*RETURNED, wx.Explanation, wx.OrderExplanation]


def methods_of(thing):
    members = inspect.getmembers(thing, inspect.isfunction) if inspect.isclass(thing) else []
    return [method for name, method in members if name[0] != "_" and method.__module__.startswith("winordx")]


@pytest.fixture(scope="module")
def given():
    """The names that an example may take for granted. The API reference lists them."""
    data = wx.datasets.state(n_series=60, n_steps=12)
    model = wx.models.GRUClassifier(3, hidden=8).eval()
    return dict(wx=wx, np=np, pd=pd, torch=torch, data=data, train=data.train, test=data.test, model=model)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_examples_run(name, given, real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    thing = PUBLIC[name]
    assert ">>> " in thing.__doc__
    names = dict(given)
    for documented in [thing, *methods_of(thing)]:
        for example in doctest.DocTestParser().get_examples(inspect.getdoc(documented) or ""):
            for reader, folder in [("physionet2012", "physionet2012"), ("sentiment", "sentiment")]:
                if f"datasets.{reader}" in example.source:
                    real_data(folder)
            if example.want:
                assert repr(eval(example.source, names)).split() == example.want.split()
            else:
                exec(example.source, names)


@pytest.mark.parametrize("name", PUBLIC)
def test_every_method_and_argument_is_described(name):
    thing = PUBLIC[name]
    called = methods_of(thing) + ([] if thing in NOT_BUILT_BY_HAND else [thing])
    assert not [function.__name__ for function in called if not inspect.getdoc(function)]
    bare = [
        f"{function.__name__}({argument})"
        for function in called
        for argument, comment in docments(function, returns=False, args_kwargs=True).items()
        if argument != "self" and not comment
    ]
    assert not bare
