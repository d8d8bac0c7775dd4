"""Data sets: synthetic ones with a known answer, real ones, and your own."""

from winordx.datasets.dataset import Dataset, from_arrays
from winordx.datasets.events import physionet2012_events
from winordx.datasets.frames import from_frame
from winordx.datasets.mimic import mimic3
from winordx.datasets.physionet import physionet2012
from winordx.datasets.sentences import sentiment
from winordx.datasets.synthetic import delayed_spike, spike, state
from winordx.datasets.whole_series import freq_shapes, low_var, seq_comb
from winordx.core.series import Split

__all__ = [
    "Dataset",
    "Split",
    "delayed_spike",
    "freq_shapes",
    "from_arrays",
    "from_frame",
    "low_var",
    "mimic3",
    "physionet2012",
    "physionet2012_events",
    "sentiment",
    "seq_comb",
    "spike",
    "state",
]
