"""Data sets: synthetic ones with a known answer, real ones, and your own."""

from winordx.core.series import Split
from winordx.datasets.dataset import Dataset, from_arrays
from winordx.datasets.dataset import sentiment
from winordx.datasets.mimic import mimic3
from winordx.datasets.physionet import physionet2012, physionet2012_events
from winordx.datasets.synthetic import delayed_spike, freq_shapes, low_var, seq_comb, spike, state
from winordx.tables.events import from_events
from winordx.tables.frames import from_frame

__all__ = [
    "Dataset",
    "Split",
    "delayed_spike",
    "freq_shapes",
    "from_arrays",
    "from_events",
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
