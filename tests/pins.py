"""What a release offers and computes. `python tests/pins.py` records it, from the winordx that Python finds."""

import contextlib
import inspect
import io
import json
import re
from pathlib import Path

import numpy as np
import torch

import winordx as wx
from winordx.cli import main
from winordx.report import Report
from winordx.winit.episodes import Episode, Episodes
from winordx.winit.monitor import Monitor, Update

RELEASED = Path(__file__).with_name("released")
FORMAT_1 = Path(__file__).with_name("formats") / "1"
PACKAGES = [wx, wx.baselines, wx.datasets, wx.evaluation, wx.models, wx.ordshap]
COMMANDS = ["demo", "explain", "bench", "reproduce"]


def parameters_of(function):
    """The name, kind and default of each parameter."""
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def members_of(cls):
    """The public methods, properties and fields that winordx gives a class, whichever base they come from."""
    members = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("winordx"):
            for name in [*vars(base), *vars(base).get("__annotations__", {})]:
                member = getattr(cls, name, None)
                if not name.startswith("_"):
                    members[name] = parameters_of(member) if inspect.isfunction(member) else None
    return members


def interface():
    """Every public name, with its parameters if it can be called."""
    things = {cls.__name__: cls for cls in (Report, Episode, Episodes, Monitor, Update)}
    for package in PACKAGES:
        things |= {f"{package.__name__}.{name}": getattr(package, name) for name in package.__all__}
    names = {}
    for name, thing in things.items():
        made_by_users = callable(thing) and name.startswith("winordx")
        names[name] = parameters_of(thing) if made_by_users else None
        if inspect.isclass(thing):
            names |= {f"{name}.{member}": parameters for member, parameters in members_of(thing).items()}
    return names


def printed_by(*arguments):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output), contextlib.suppress(SystemExit):
        main(arguments)
    return output.getvalue()


def command_line():
    """The flags of each command, and the experiments that `--only` takes."""
    offered = {}
    for command in COMMANDS:
        usage = printed_by(command, "--help").partition("\n\n")[0]
        offered[command] = sorted(set(re.findall(r"--\w+", usage)))
    offered["experiments"] = re.findall(r"'(\w+)'", printed_by("reproduce", "--only", "?"))
    return offered


def series(count=4, steps=9, seed=0):
    return np.random.default_rng(seed).normal(size=(count, steps, 3)).astype(np.float32)


def saved(name):
    return wx.load(FORMAT_1 / f"{name}.wx")


def forecaster(x, scale):
    """Two values from the last four steps, with an extra input."""
    return torch.stack([x[:, :, 0].sum(1) * scale, (x[:, -1, 1] * x[:, 0, 2]).tanh()], 1)


def results():
    """Each explainer's result on a few seeded models, as a function that computes it."""
    train = series(16, seed=1)
    x = series()
    ragged = {"lengths": [9, 9, 6, 4]}
    scale = {"extras": {"scale": np.arange(1.0, 5.0)}}
    gaps = np.where(series(seed=2) > 1.2, np.nan, x)
    tokens = np.random.default_rng(0).integers(1, 3, (2, 5))
    binary = wx.models.GRUClassifier(3, hidden=8, seed=1)
    fixed = wx.Predictor(forecaster, output="values", context=4, per_step=False)
    tolerant = wx.Predictor(lambda x: x.nan_to_num().cumsum(1).sum(2).tanh(), output="logits")
    models = {"binary": binary, "lstm": saved("LSTMClassifier"), "conv": saved("ConvClassifier")}
    explainers = {
        "WinIT": lambda model: wx.WinIT(model, window=3, generator="marginal"),
        "WinIT js": lambda model: wx.WinIT(model, generator="marginal", samples=2, distance="js", aggregate="max"),
        "WinIT groups": lambda model: wx.WinIT(model, generator="carry", groups=[[0, 2], [1]], target=1),
        "WinIT auto": lambda model: wx.WinIT(model, window="auto", generator="carry"),
        "OrdShap": lambda model: wx.OrdShap(model, budget=600),
        "OrdShap ls": lambda model: wx.OrdShap(model, method="ls", budget=400, seed=3),
        "IG": wx.baselines.IntegratedGradients,
        "DeepLIFT": wx.baselines.DeepLift,
        "GradientSHAP": lambda model: wx.baselines.GradientShap(model, samples=8),
        "FO": wx.baselines.FO,
        "AFO": wx.baselines.AFO,
        "FIT": lambda model: wx.baselines.FIT(model, epochs=1),
        "Dynamask": lambda model: wx.baselines.Dynamask(model, areas=[0.2], steps=10),
        "Random": wx.baselines.Random,
    }
    cases = {
        f"{method}, {name}": lambda make=make, model=model: make(model).fit(train).attribute(x, **ragged)
        for method, make in explainers.items()
        for name, model in models.items()
    }
    learned = wx.WinIT(binary, window=3, generator=saved("GRUGenerator"))
    return cases | {
        "WinIT, a saved generator": lambda: learned.attribute(x),
        "WinIT, one prediction": lambda: learned.attribute(x, at=-2, **ragged),
        "WinIT, a trained generator": lambda: wx.WinIT(binary, window=2).fit(train).attribute(x),
        "WinIT, a forecast": lambda: wx.WinIT(fixed, generator="carry").attribute(x, at=-1, **scale),
        "WinIT, gaps": lambda: wx.WinIT(tolerant, window=3, generator="carry").attribute(gaps),
        "OrdShap, a forecast": lambda: wx.OrdShap(fixed, baseline=0.5, target=1).attribute(x[:, :4], **scale),
        "OrdShap, gaps": lambda: wx.OrdShap(tolerant, baseline=0.0).attribute(gaps, block=3),
        "OrdShap, features": lambda: wx.OrdShap(binary, baseline=0.0).attribute(x[:1], block=3, per_feature=True),
        "OrdShap, corrected": lambda: wx.OrdShap(binary, baseline=0.0, permutations=2).attribute(x[:1]),
        "OrdShap, tokens": lambda: wx.OrdShap(saved("TransformerClassifier"), baseline=0).attribute(tokens),
    }


def numbers_of(result):
    """The public arrays of a result."""
    arrays = {name: value for name, value in vars(result).items() if isinstance(value, np.ndarray)}
    return {name: value for name, value in arrays.items() if not name.startswith("_")}


def other_numbers():
    """What is computed from results, and the generated data."""
    x = series()
    model = wx.models.GRUClassifier(3, hidden=8, seed=1)
    winit = wx.WinIT(model, window=3, generator="marginal").fit(series(16, seed=1))
    exp = winit.attribute(x)
    monitor = winit.monitor()
    updates = [monitor.update(step) for step in x[0]]
    table = wx.evaluate(model, x, {"WinIT": exp}, k=3, fraction=0.2)
    numbers = {
        "evaluate": table["value"].to_numpy(),
        "mask": wx.evaluation.mask(x, exp, k=2)[0],
        "episodes": winit.episodes(exp).to_frame()[["series", "start", "end", "delay", "change"]].to_numpy(float),
        "monitor": updates[-1].importance,
    }
    for name in ("spike", "delayed_spike", "state"):
        numbers[name] = getattr(wx.datasets, name)(n_series=10, n_steps=12).test.x
    return numbers


def long_calls():
    """Calls with `out=`, as functions of the folder. Each makes eight shards."""
    x = series(8, 6)
    train = series(16, seed=1)
    scale = {"extras": {"scale": np.arange(1.0, 9.0)}}
    model = saved("GRUClassifier")
    fixed = wx.Predictor(forecaster, output="values", context=4, per_step=False)
    winit = wx.WinIT(model, window=2, generator=saved("GRUGenerator"), groups={"g": [0, 2], "h": [1]})
    return {
        "winit": lambda out: winit.attribute(x, out=out),
        "winit-at": lambda out: wx.WinIT(fixed, generator="carry").attribute(x, at=-1, out=out, **scale),
        "ordshap": lambda out: wx.OrdShap(model).fit(train).attribute(x, times=[0, 0, 1, 1, 2, 2], out=out),
        "afo": lambda out: wx.baselines.AFO(model).fit(train).attribute(x, out=out),
        "ig": lambda out: wx.baselines.IntegratedGradients(model).attribute(x, out=out),
    }


def record():
    computed = {name: compute() for name, compute in results().items()}
    numbers = other_numbers()
    for name, result in computed.items():
        numbers |= {f"{name}: {field}": array for field, array in numbers_of(result).items()}
    np.savez_compressed(RELEASED / f"numbers-{wx.__version__}.npz", **numbers)

    metas = {name: dict(result.meta) for name, result in computed.items()}
    offered = {"names": interface(), "command line": command_line(), "meta": metas}
    sections = []
    for section, entries in offered.items():
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        sections.append(f' "{section}": {{\n{lines}\n }}')
    (RELEASED / f"interface-{wx.__version__}.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")

    for name, call in long_calls().items():
        folder = RELEASED / f"halfway-{wx.__version__}" / name
        call(folder)
        for shard in sorted(folder.glob("shard-*.wx"))[3:]:
            shard.unlink()


if __name__ == "__main__":
    record()
