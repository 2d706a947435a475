"""Loads topology models, and validates their labels and transitions."""

import copy
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kbest.definitions.alphabet import PROTEIN
from kbest.io.model_bytes import read_model_bytes
from kbest.models.chain import Chain
from kbest.topology.chains import Component, convert_to_chain, split_components
from kbest.topology.labels import FIRST_LABELS, HELIX, INSIDE, LABEL_SPECS, LABELS, OUTSIDE
from kbest.topology.language_model import DEFAULT_WEIGHTS, LanguageModel
from kbest.topology.network import FORMAT, UNKNOWN_RESIDUE, Network, create_kernel, encode_bytes
lazy from kbest.models.hmm import HMM
lazy from kbest.storage import load

type ModelSource = HMM | Network | str | os.PathLike[str] | None

_MIN_LOG_EMISSION = -10.0  # keeps an average finite where a state never emits some residue


class ModelGraph(NamedTuple):
    chain: Chain
    components: list[Component]


class Scorer(NamedTuple):
    """`compute_scores(encode(residues))` is the input of the model's chain. The first step holds the GIL."""

    encode: Callable[[bytes], Any]
    compute_scores: Callable[[Any], np.ndarray]


_graph_cache: weakref.WeakKeyDictionary[HMM | Network, ModelGraph] = weakref.WeakKeyDictionary()


def load_model(source: ModelSource = None) -> HMM | Network:
    """Load and validate a topology model.

    Parameters
    ----------
    source : HMM, Network, str, path or None, default None
        A model or a model file; None for the default network; "membrane" for the HMM; "esm" for the more accurate
        network, which needs `torch` and `transformers` and downloads ESM-2 once; or "esm:DIRECTORY" for that network
        with ESM-2 from a directory.

    Returns
    -------
    HMM or Network

    Raises
    ------
    ValueError
        If the file is invalid, or the model's labels or transitions do not define topologies.
    OSError
        If a file cannot be read or downloaded.
    ImportError
        If the model needs ESM-2, and `torch` or `transformers` is not installed.
    """
    if source is None:
        return _load_bundled_network("network.json")
    model: object = source
    if isinstance(source, str) and source.partition(":")[0] == "esm":
        model = _load_esm_network(source.partition(":")[2] if ":" in source else None)
    elif isinstance(source, str | os.PathLike):
        model = Network.load(source) if _is_network_file(source) else load(source)
    if not isinstance(model, Network) and not isinstance(model, HMM):  # Testing Network first avoids loading HMM.
        raise ValueError(f"model must be an HMM or a Network, not {type(model).__name__}")
    if isinstance(model, Network) and uses_language_model(model) and model.language_model is None:
        model = _attach_language_model(model, DEFAULT_WEIGHTS)
    get_graph(model)
    return model


def uses_language_model(model: HMM | Network) -> bool:
    return isinstance(model, Network) and model.projection is not None


def get_graph(model: HMM | Network) -> ModelGraph:
    """Return the model's chain and its components."""
    if model not in _graph_cache:
        chain = model.chain if isinstance(model, Network) else convert_to_chain(model)
        _validate_labels(chain)
        _graph_cache[model] = ModelGraph(chain, split_components(chain))
    return _graph_cache[model]


def create_scorer(model: HMM | Network) -> Scorer:
    if not isinstance(model, Network):
        return Scorer(bytes, functools.partial(_compute_hmm_scores, model))
    if uses_language_model(model):
        return Scorer(bytes, model.scores)
    return Scorer(encode_bytes, create_kernel(model).compute_scores)


def _compute_hmm_scores(model: HMM, sequence: bytes) -> np.ndarray:
    """Score an unknown residue as the average loop residue. If marginalized, a run of them would become a helix."""
    scores = np.ascontiguousarray(model.scores(sequence))
    if model.alphabet != PROTEIN:
        return scores
    is_unknown = (scores[:, ~model.silent] > -1e-9).all(axis=1) & (PROTEIN.encode(sequence) >= UNKNOWN_RESIDUE)
    if is_unknown.any():
        residue_scores = np.maximum(model.scores("".join(PROTEIN.symbols)), _MIN_LOG_EMISSION)
        loop_distribution = np.exp(residue_scores[:, [label in (INSIDE, OUTSIDE) for label in model.labels]]).mean(
            axis=1
        )
        scores[is_unknown] = loop_distribution @ residue_scores
    return scores


@functools.cache
def _load_bundled_network(name: str) -> Network:
    return Network.load(os.path.join(os.path.dirname(__file__), name))


@functools.cache
def _load_esm_network(directory: str | None) -> Network:
    if directory is not None and not os.path.isdir(directory := os.path.expanduser(directory)):
        raise ValueError(f"esm:{directory} is not a directory: pass one that contains the files of {DEFAULT_WEIGHTS}")
    return _attach_language_model(_load_bundled_network("esm.json"), directory or DEFAULT_WEIGHTS)


def _attach_language_model(network: Network, weights: str) -> Network:
    network = copy.copy(network)
    network.language_model = _load_language_model(weights)
    width, expected_width = network.language_model.width, len(np.asarray(network.projection))
    if width != expected_width:
        raise ValueError(f"{weights} has embedding width {width}, but the network expects {expected_width}")
    return network


_load_language_model = functools.cache(LanguageModel)


def _is_network_file(path: str | os.PathLike[str]) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        return f'"{FORMAT}'.encode() in read_model_bytes(path)
    except ValueError:  # `kbest.load` reports the error.
        return False


def _validate_labels(chain: Chain) -> None:
    """Raise ValueError unless a path's first label and its helix or strand count determine its topology."""
    if not {HELIX, INSIDE, OUTSIDE} <= set(chain.label_names) <= set(LABELS):
        actual_labels = ", ".join(map(str, chain.label_names[:12]))
        raise ValueError(f"model must have the labels M, i and o, and optionally n, h, c, B and p, not {actual_labels}")
    for label in ("", *LABELS):
        if invalid := sorted(
            _find_successor_labels(chain, label) - set(LABEL_SPECS[label].successors if label else FIRST_LABELS)
        ):
            violation = f"go from {label} to {invalid[0]}" if label else f"start in {invalid[0]}"
            raise ValueError(f"a path of a topology model may not {violation}: remove that transition")


def _find_successor_labels(model: Chain, label: str) -> set[str]:
    """Return the labels that can follow `label`, or that can start a path if `label` is empty."""
    sources, targets = model.edges

    def find_successors(states: np.ndarray) -> np.ndarray:
        return np.bincount(targets[states[sources]], minlength=model.n_states) > 0

    is_initial = model.start > -np.inf
    reached = find_successors(np.array([state_label == label for state_label in model.labels])) if label else is_initial
    while (frontier := find_successors(reached & model.silent) & ~reached).any():
        reached |= frontier
    return {str(model.labels[state]) for state in np.flatnonzero(reached & ~model.silent)}
