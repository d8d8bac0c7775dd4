"""Models as users write them, and the oracle that WinIT is compared with."""

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import winordx as wx
from winordx.winit.scoring import literal_winit

D, H = 3, 8


class Net(nn.Module):
    """Some layers, and a `forward` given as a function of (net, x)."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run, self.head = run, nn.Linear(H, 1)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.run(self, x)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(D, H, batch_first=True), nn.Linear(H, 1)

    def forward(self, x, lengths):
        states, _ = self.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return self.head(pad_packed_sequence(states, batch_first=True)[0])


def gru(inputs=D, hidden=H, **options):
    return nn.GRU(inputs, hidden, batch_first=True, **options)


def plain(m, x):
    return m.head(m.rnn(x)[0])


def looped(m, x):
    state, outputs = None, []
    for step in x.split(1, 1):
        output, state = m.rnn(step, state)
        outputs.append(output)
    return m.head(torch.cat(outputs, 1))


def left_conv(m, x):
    return m.conv(nn.functional.pad(x.transpose(1, 2), (2, 0))).transpose(1, 2)


def position(x):
    return torch.arange(x.shape[1], dtype=x.dtype)[:, None]


def attention_pool(m, x):
    states = m.rnn(x)[0]
    return m.head((m.score(states).softmax(1) * states).sum(1))


def masked_attention(m, x):
    mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], dtype=x.dtype)
    return m.head(m.layer(m.project(x), src_mask=mask))


def cell_loop(m, x, fade=lambda h, step: h):
    """A loop over `m.cell`, which `fade` may interrupt."""
    h = x.new_zeros(len(x), H)
    memory = x.new_zeros(len(x), H)
    states = []
    for step in x.unbind(1):
        if isinstance(m.cell, nn.LSTMCell):
            h, memory = m.cell(step, (fade(h, step), memory))
        else:
            h = m.cell(step, fade(h, step))
        states.append(h)
    return m.head(torch.stack(states, 1))


def fading_loop(m, x):
    return cell_loop(m, x, lambda h, step: h * torch.exp(-step[:, :1].abs()))


# name: (the engine that must be chosen, the model)
MODELS = {
    "gru": ("resume", lambda: wx.models.GRUClassifier(D, hidden=H)),
    "gru, 3 layers": ("resume", lambda: wx.models.GRUClassifier(D, hidden=H, layers=3)),
    "lstm, 4 classes": ("resume", lambda: wx.models.LSTMClassifier(D, hidden=H, layers=2, n_classes=4)),
    "rnn": ("resume", lambda: Net(plain, rnn=nn.RNN(D, H, batch_first=True, nonlinearity="relu"))),
    "lstm with projection": ("resume", lambda: Net(plain, rnn=nn.LSTM(D, 12, batch_first=True, proj_size=H))),
    "last step only": ("resume", lambda: Net(lambda m, x: plain(m, x)[:, -1], rnn=gru())),
    "final state, squeezed": ("resume", lambda: Net(lambda m, x: m.head(m.rnn(x)[1].squeeze()).squeeze(), rnn=gru())),
    "in-place on the state": ("resume", lambda: Net(lambda m, x: m.head(m.rnn(x)[1][-1].relu_()), rnn=gru())),
    "time first inside": (
        "resume",
        lambda: Net(lambda m, x: plain(m, x.transpose(0, 1)).transpose(0, 1), rnn=nn.GRU(D, H)),
    ),
    "own zero state": ("resume", lambda: Net(lambda m, x: m.head(m.rnn(x, torch.zeros(1, len(x), H))[0]), rnn=gru())),
    "state from the first step": (
        "resume",
        lambda: Net(lambda m, x: m.head(m.rnn(x, m.start(x[:, 0])[None])[0]), rnn=gru(), start=nn.Linear(D, H)),
    ),
    "one layer used twice": ("resume", lambda: Net(lambda m, x: m.head(m.rnn(x)[0] * m.rnn(-x)[0]), rnn=gru())),
    "a loop over time": ("resume", lambda: Net(looped, rnn=gru())),
    "packed": ("resume", Packed),
    "a loop over a cell": ("resume", lambda: Net(cell_loop, cell=nn.LSTMCell(D, H))),
    "a loop whose state fades": ("resume", lambda: Net(fading_loop, cell=nn.GRUCell(D, H))),
    "convnet": ("causal", lambda: wx.models.ConvClassifier(D, hidden=H, layers=2, kernel=3)),
    "convolution, then a running sum": (
        "causal",
        lambda: Net(lambda m, x: m.head(left_conv(m, x).cumsum(1)), conv=nn.Conv1d(D, H, 3)),
    ),
    "convolution before the rnn": (
        "causal",
        lambda: Net(lambda m, x: plain(m, left_conv(m, x)), rnn=gru(), conv=nn.Conv1d(D, D, 3)),
    ),
    "position code": ("causal", lambda: Net(lambda m, x: plain(m, x + position(x).sin()), rnn=gru())),
    "faint position code": ("causal", lambda: Net(lambda m, x: plain(m, x + 1e-4 * position(x)), rnn=gru())),
    "position code, late only": ("causal", lambda: Net(lambda m, x: plain(m, x + (position(x) > 10)), rnn=gru())),
    "alarm on a running maximum": (
        "causal",
        lambda: Net(lambda m, x: plain(m, x) + 3 * (x[..., :1].cummax(1).values > 6), rnn=gru()),
    ),
    "masked transformer": (
        "causal",
        lambda: Net(
            masked_attention, project=nn.Linear(D, H), layer=nn.TransformerEncoderLayer(H, 2, 16, batch_first=True)
        ),
    ),
    "attention pooling": ("prefix", lambda: Net(attention_pool, rnn=gru(), score=nn.Linear(H, 1))),
    "bidirectional": ("prefix", lambda: Net(plain, rnn=gru(hidden=H // 2, bidirectional=True))),
    "centred on the series' mean": (
        "prefix",
        lambda: Net(lambda m, x: plain(m, x - x.mean(1, keepdim=True)), rnn=gru()),
    ),
    "convolution that sees ahead": (
        "prefix",
        lambda: Net(lambda m, x: m.head(m.conv(x.transpose(1, 2)).transpose(1, 2)), conv=nn.Conv1d(D, H, 3, padding=1)),
    ),
}

_USUAL_ROUTE = {"resume": "resume-tuned", "causal": "causal", "prefix": "prefix"}
ROUTE_OF = {name: _USUAL_ROUTE[engine] for name, (engine, _) in MODELS.items()} | {
    "rnn": "resume",
    "lstm with projection": "resume",
    "a loop whose state fades": "resume-loop",
    "convnet": "streamed-conv",
    "masked transformer": "cached-attention",
}


def last_logits(model, x):
    output = model(x, torch.full((len(x),), x.shape[1])) if isinstance(model, Packed) else model(x)
    return output[:, -1] if output.ndim == 3 else output.reshape(len(x), -1)


def distribution(logits):
    return logits.softmax(-1) if logits.shape[-1] > 1 else torch.cat([(-logits).sigmoid(), logits.sigmoid()], -1)


class Table:
    """A generator whose replacements are fixed in advance, for each start, sample and lag."""

    def __init__(self, steps, samples, window, features=D):
        self.table = torch.randn(1, steps, samples, window, features)

    def forecast(self, x, starts, steps, noise=None):
        return self.table[:, starts, :, :steps].expand(len(x), -1, -1, -1, -1)


def oracle(model, x, generator, predict=None, **options):
    """`by_lag` from the literal algorithm."""
    x = torch.as_tensor(x)
    table = generator.table[:, : x.shape[1]].expand(len(x), -1, -1, -1, -1).to(x)
    return literal_winit(predict or (lambda x: distribution(last_logits(model.eval(), x))), x, table, **options).numpy()


def logits(model):
    return wx.Predictor(model, output="logits")


def series(count=3, steps=14, features=D, seed=0):
    return np.random.default_rng(seed).normal(size=(count, steps, features)).astype(np.float32)
