"""Membrane protein topology prediction, with exact probabilities and ranked alternatives."""

from kbest.topology.labels import LABELS
from kbest.topology.language_model import LanguageModel
from kbest.topology.models import load_model
from kbest.topology.network import Network, Weights
from kbest.topology.prediction import Prediction, Topology
from kbest.topology.predictor import predict, predict_batch
lazy from kbest.topology.agglomeration import Consensus, consensus
lazy from kbest.topology.groups import Confidence, Group, confidence, group_paths, heaviest_group, largest_group
lazy from kbest.topology.measures import HelixLayout, bbm_correct, bbm_distance, layout, phobius_correct, same_topology

__all__ = [
    "LABELS",
    "Confidence",
    "Consensus",
    "Group",
    "HelixLayout",
    "LanguageModel",
    "Network",
    "Prediction",
    "Topology",
    "Weights",
    "bbm_correct",
    "bbm_distance",
    "confidence",
    "consensus",
    "group_paths",
    "heaviest_group",
    "largest_group",
    "layout",
    "load_model",
    "phobius_correct",
    "predict",
    "predict_batch",
    "same_topology",
]
