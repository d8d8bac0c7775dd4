"""Data sets: synthetic ones with a known answer, real ones, and your own."""

from winordx.datasets.core import Dataset, from_arrays
from winordx.datasets.events import physionet2012_events
from winordx.datasets.physionet import physionet2012
from winordx.datasets.sentences import sentiment
from winordx.datasets.synthetic import delayed_spike, spike, state
from winordx.series import Split

__all__ = [
    "Dataset",
    "Split",
    "delayed_spike",
    "from_arrays",
    "physionet2012",
    "physionet2012_events",
    "sentiment",
    "spike",
    "state",
]
