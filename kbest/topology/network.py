"""A small convolutional network that scores the states of a `Chain`."""

import json
import operator
import os
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kbest._pickling.versioning import export_from
from kbest.definitions.alphabet import PROTEIN
from kbest.errors import InvalidInputError
from kbest.io.model_bytes import read_model_bytes
from kbest.io.output import open_output
from kbest.models.chain import Chain
from kbest.topology._kernels import kernels
from kbest.topology.chains import select_states_by_label
from kbest.topology.labels import SIGNAL_LABELS
lazy from kbest.topology.language_model import LanguageModel

FORMAT = "kbest-topology-network-"  # followed by the version
VERSION = 2
UNKNOWN_RESIDUE = len(PROTEIN)

_INVALID_CODE = 255
_BYTE_TO_CODE = bytes(_INVALID_CODE if code < 0 else code for code in PROTEIN.ascii_codes())
_MAX_LAYERS = 12  # Each layer doubles the dilation.


@export_from("kbest.topology")
class Weights(NamedTuple):
    """The parameters of a `Network` with c channels and m score columns.

    Attributes
    ----------
    residues : ndarray of shape (21, c)
        The residue embeddings. The last row is for ambiguous residues.
    places : ndarray of shape (9, c)
        The embeddings of the position features.
    filters : ndarray of shape (layers, 3 * c, c)
        The convolution kernels. Layer k has dilation 2**k.
    biases : ndarray of shape (layers, c)
        The convolution biases.
    context : ndarray of shape (2 * c, c)
        The projection of each channel's global mean and maximum.
    output : ndarray of shape (c, m)
        The output layer.
    emissions : ndarray of shape (21, m)
        A score for each residue type, added to the output.
    """

    residues: np.ndarray
    places: np.ndarray
    filters: np.ndarray
    biases: np.ndarray
    context: np.ndarray
    output: np.ndarray
    emissions: np.ndarray


@export_from("kbest.topology")
class Network:
    """A conditional random field whose state scores come from a dilated convolutional network.

    Parameters
    ----------
    chain : Chain
        The states and transitions. Its input is `scores(sequence)`.
    weights : Weights
        The network's parameters. They are stored as float32.
    far_columns : iterable of int, default ()
        The score columns of residues far from a membrane. Above 200 residues they shrink towards their mean, so that a
        small bias at thousands of residues cannot outweigh a signal peptide or a helix.
    far_floors : array_like of shape (len(far_columns),), default zeros
        The minimum fraction of its deviation from the mean that each of these columns retains.
    projection : array_like of shape (width, c), optional
        Projects ESM-2 embeddings onto the channels. `load_model` then sets `language_model`.

    Raises
    ------
    ValueError
        If the shapes are inconsistent or a weight is not finite.
    """

    # Defaults for the attributes that pickles of earlier releases lack.
    far_columns: tuple[int, ...] = ()
    far_floors = np.zeros(0, np.float32)
    projection: np.ndarray | None = None
    language_model: LanguageModel | None = None

    def __init__(
        self,
        chain: Chain,
        weights: Weights,
        *,
        far_columns: Iterable[int] = (),
        far_floors: ArrayLike | None = None,
        projection: ArrayLike | None = None,
    ) -> None:
        if chain.durations is not None:
            raise ValueError("a network's chain cannot have durations: expand them into states, as ModelBuilder does")
        if chain.trellis_builder.required_length is not None:
            raise ValueError("a network's chain cannot have transitions that vary by step: pass one transition matrix")
        columns = np.arange(chain.n_states) if chain.columns is None else chain.columns
        width = int(columns.max()) + 1
        self.chain = chain
        self.weights = _validate_weights(weights, width)
        self.far_columns = tuple(map(operator.index, far_columns))
        if not set(self.far_columns) <= set(range(width)):
            raise ValueError(f'"far_columns" must be in the range 0 to {width - 1}, not {self.far_columns}')
        self.far_floors = _as_weights(
            "far_floors", np.zeros(len(self.far_columns)) if far_floors is None else far_floors
        )
        _check_shape("far_floors", self.far_floors, (len(self.far_columns),))
        if projection is not None:
            self.projection = _as_weights("projection", projection)
            _check_shape("projection", self.projection, (len(self.projection), self.weights.residues.shape[1]))
        is_signal = select_states_by_label(chain, SIGNAL_LABELS)
        self._signal_states = np.flatnonzero(np.bincount(columns[is_signal]))  # np.unique would import numpy.ma

    @property
    def label_names(self) -> Sequence[Hashable]:
        """The distinct labels of `chain`."""
        return self.chain.label_names

    def scores(self, sequence: str | bytes) -> NDArray[np.float32]:
        """Compute the input of `chain` for a protein.

        Parameters
        ----------
        sequence : str or bytes
            The n residues, without alignment gaps.

        Returns
        -------
        ndarray of shape (n, m)
            Log scores. State j reads column `chain.columns[j]`.

        Raises
        ------
        InvalidInputError
            If `sequence` is empty or has a symbol outside `kbest.PROTEIN`.
        """
        codes, projected = encode_residues(sequence), None
        if self.projection is not None:
            if self.language_model is None:
                raise ValueError("the network has a projection but no language_model: open it with load_model")
            blocks = map(np.ascontiguousarray, self.language_model.embed(codes))
            projected = np.concatenate([kernels.multiply_matrices(block, self.projection) for block in blocks])
        return create_kernel(self).compute_scores(codes, projected)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the network atomically as JSON, with the weights rounded to four decimals.

        Parameters
        ----------
        path : str or path
            The output file. A suffix such as `.gz` selects compression.

        Raises
        ------
        OSError
            If the file cannot be written.
        """
        chain = self.chain
        end = np.zeros(chain.n_states) if chain.end is None else chain.end
        document = {
            "format": f"{FORMAT}{VERSION}",
            "states": chain.states,
            "labels": chain.labels,
            "start": {state: score for state, score in enumerate(chain.start.tolist()) if score > -np.inf},
            "end": {state: score for state, score in enumerate(end.tolist()) if score > -np.inf},
            "edges": [array.tolist() for array in (*chain.edges, chain.edge_scores)],
            "columns": None if chain.columns is None else chain.columns.tolist(),
            "far_columns": self.far_columns,
        }
        arrays = self.weights._asdict() | {"far_floors": self.far_floors}
        arrays |= {} if self.projection is None else {"projection": self.projection}
        document |= {name: array.astype(float).round(4).tolist() for name, array in arrays.items()}
        with open_output(path) as output:
            output.write(json.dumps(document, separators=(",", ":"), allow_nan=False).encode())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Network:
        """Read a file that `save` wrote, in this release or an earlier one.

        Parameters
        ----------
        path : str or path
            The file, which may be compressed.

        Returns
        -------
        Network

        Raises
        ------
        ValueError
            If the file is corrupt, is not a network, or has a newer format version.
        """
        try:
            return _parse_document(json.loads(read_model_bytes(path)))
        except KeyError as error:
            raise ValueError(f"{os.fspath(path)}: the network lacks the key {error}") from error
        except json.JSONDecodeError as error:
            raise ValueError(f"{os.fspath(path)}: corrupt or truncated JSON: {error}") from error
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from error


def create_kernel(network: Network) -> kernels.NetworkKernel:
    return kernels.NetworkKernel(network.weights, network.far_columns, network.far_floors, network._signal_states)


def encode_residues(sequence: str | bytes) -> np.ndarray:
    """Return the residue codes, with `UNKNOWN_RESIDUE` for every ambiguous symbol."""
    if not len(sequence):
        raise InvalidInputError("the sequence is empty: it needs at least one residue")
    return np.minimum(PROTEIN.encode(sequence), UNKNOWN_RESIDUE)


def encode_bytes(sequence: bytes) -> bytes:
    """Return the codes of `PROTEIN.encode`, with a fifth of its overhead."""
    codes = sequence.translate(_BYTE_TO_CODE)
    return PROTEIN.encode(sequence).tobytes() if _INVALID_CODE in codes else codes


def _parse_document(document: Any) -> Network:
    name = str(document.get("format")) if isinstance(document, dict) else ""
    version = name.removeprefix(FORMAT)
    if not name.startswith(FORMAT) or not version.isdecimal() or int(version) < 1:
        raise ValueError(f'not a topology network: "format" must be "{FORMAT}N", not {name!r}')
    if int(version) > VERSION:
        raise ValueError(f"the format version is {version}, above the supported {VERSION}: upgrade kbest")
    m = len(document["states"])
    if len(document["labels"]) != m:
        raise ValueError(f'"labels" must have one entry for each of the {m} states')
    if not isinstance(document["edges"], list) or len(document["edges"]) != 3:
        raise ValueError('"edges" must be three lists: sources, targets and scores')
    chain = Chain.from_edges(
        *document["edges"],
        n_states=m,
        start=_parse_state_scores(document, "start", m),
        end=_parse_state_scores(document, "end", m),
        silent=[label is None for label in document["labels"]],
        labels=document["labels"],
        states=document["states"],
        columns=document.get("columns"),
    )
    weights = Weights(*(document[name] for name in Weights._fields))
    return Network(
        chain, weights, **{key: document[key] for key in ("far_columns", "far_floors", "projection") if key in document}
    )


def _parse_state_scores(document: dict[str, Any], key: str, n_states: int) -> list[float]:
    scores, state_keys = document[key], [str(state) for state in range(n_states)]
    if not isinstance(scores, dict) or scores.keys() - state_keys:
        raise ValueError(f'"{key}" must map state indices (0 to {n_states - 1}) to scores')
    return [scores.get(state_key, -np.inf) for state_key in state_keys]


def _validate_weights(weights: Weights, m: int) -> Weights:
    """Return `weights` as float32 after checking their shapes, because some invalid shapes would broadcast."""
    arrays = {name: _as_weights(name, values) for name, values in weights._asdict().items()}
    c, layers, code_count = arrays["residues"].shape[-1], len(arrays["filters"]), UNKNOWN_RESIDUE + 1
    if not 1 <= layers <= _MAX_LAYERS:
        raise ValueError(f'"filters" must have 1 to {_MAX_LAYERS} layers, not {layers}')
    shapes = (code_count, c), (9, c), (layers, 3 * c, c), (layers, c), (2 * c, c), (c, m), (code_count, m)
    for (name, array), shape in zip(arrays.items(), shapes, strict=True):
        _check_shape(name, array, shape)
    return Weights(**arrays)


def _as_weights(name: str, values: ArrayLike) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            array = np.ascontiguousarray(values, np.float32)
    except ValueError, TypeError:
        raise ValueError(f'"{name}" must be an array of numbers') from None
    if not np.isfinite(array).all():
        raise ValueError(f'"{name}" must be finite in float32, but contains NaN or infinity')
    return array


def _check_shape(name: str, array: np.ndarray, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f'"{name}" must have the shape {shape}, not {array.shape}')
