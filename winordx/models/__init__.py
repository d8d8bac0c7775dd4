"""Classifiers to explain, their training, and the generators that replace removed observations."""

from winordx.models.classifiers import ConvClassifier, GRUClassifier, LSTMClassifier, TransformerClassifier, fit
from winordx.models.generators import CarryGenerator, GRUGenerator, MarginalGenerator
from winordx.models.table_model import TableModel as TableModel  # not public, but `load` must know it

__all__ = [
    "CarryGenerator",
    "ConvClassifier",
    "GRUClassifier",
    "GRUGenerator",
    "LSTMClassifier",
    "MarginalGenerator",
    "TransformerClassifier",
    "fit",
]
