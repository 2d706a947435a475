"""Predicts the most probable topology of a protein, and the next most probable."""

import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Literal, SupportsBytes, TypedDict, Unpack, overload

lazy from numpy.typing import ArrayLike
lazy from tqdm import tqdm

from kbest._support.checks import as_integer
from kbest._support.inputs import Inputs, add_input_index, check_on_error, zip_with_inputs
from kbest._support.threads import ordered_map, resolve_thread_count
from kbest.definitions.alphabet import check_not_dna
from kbest.errors import InvalidInputError, NoPathError
from kbest.inference.constraints import Mask
from kbest.io.gaps import UngappedSequence, remove_gaps
from kbest.topology.decoder import TopologyDecoder
from kbest.topology.models import ModelSource, create_scorer, get_graph, load_model, uses_language_model
from kbest.topology.network import Network
from kbest.topology.prediction import Prediction
lazy from kbest.models.hmm import HMM
lazy from kbest.topology.gapped import insert_gaps, select_residue_mask

MAX_RESIDUES = 100_000  # over twice the length of the longest known protein
_CHUNKS_PER_THREAD = 3  # of the remaining proteins
_MAX_CHUNK_SIZE = 64  # proteins

type LabelConstraints = Mapping[Any, Collection[str]] | Mask | ArrayLike  # The keys are positions or ranges.
type _Job = tuple[str | bytes, LabelConstraints | None]
type _Protein = tuple[Any, Mask | None, UngappedSequence, int]  # the first is encoded, and the last is the row length


class _BatchOptions(TypedDict, total=False):
    alternatives: int
    signal_peptide: bool
    constraints: Iterable[LabelConstraints | None] | None
    model: ModelSource
    posteriors: bool
    threads: int | None


class Predictor(threading.local):
    """Predicts proteins with fixed options, which are those of `predict`. Each thread has its own decoder."""

    def __init__(self, model: HMM | Network, alternatives: int, signal_peptide: bool, posteriors: bool) -> None:
        topology_count = 1 + as_integer(alternatives, "alternatives", 0)
        self._chain, components = get_graph(model)
        self._encode, self._compute_scores = create_scorer(model)
        self._decoder = TopologyDecoder(components, topology_count, signal_peptide, posteriors)

    def predict_chunk(self, jobs: Iterable[_Job]) -> list[Prediction | Exception]:
        """Return the prediction or the error for each (sequence, constraints)."""
        # Decoding evicts the interpreter from the CPU's caches, so reading all proteins first holds the GIL less.
        proteins = [_catch_input_error(self.read_protein, *job) for job in jobs]
        return [x if isinstance(x, Exception) else _catch_input_error(self.decode_protein, x) for x in proteins]

    def read_protein(self, sequence: str | bytes, constraints: LabelConstraints | None) -> _Protein:
        row = _convert_to_bytes(sequence)
        ungapped = residues, positions = remove_gaps(row)
        _check_protein(residues)
        mask = None if constraints is None else self._chain.mask(constraints, len(row))
        if mask is not None and positions is not None:
            mask = select_residue_mask(mask, constraints, positions)
        try:
            return self._encode(residues), mask, ungapped, len(row)
        except InvalidInputError as error:
            raise ungapped.map_error(error) from None

    def decode_protein(self, protein: _Protein) -> Prediction:
        encoded, mask, ungapped, row_length = protein
        try:
            prediction = self._decoder.decode(self._compute_scores(encoded), mask)
        except (InvalidInputError, NoPathError) as error:
            raise ungapped.map_error(error) from None
        return prediction if ungapped.positions is None else insert_gaps(prediction, ungapped.positions, row_length)


def predict(
    sequence: str | bytes,
    *,
    alternatives: int = 4,
    signal_peptide: bool = True,
    constraints: LabelConstraints | None = None,
    model: ModelSource = None,
    posteriors: bool = False,
) -> Prediction:
    """Predict the most probable membrane topology of a protein, and the next most probable.

    Parameters
    ----------
    sequence : str or bytes
        Up to 100,000 residues. Gaps (`-` and `.`) are not scored, but all positions count them.
    alternatives : int, default 4
        The maximum number of other topologies.
    signal_peptide : bool, default True
        If false, condition on there being no signal peptide.
    constraints : mapping, Mask or array_like of shape (n, n_states), optional
        `{position or range: label or set of labels}`. All probabilities are conditional on the constraints.
    model : HMM, Network, str or path, optional
        A source for `load_model`. The default is the bundled network.
    posteriors : bool, default False
        Whether to compute the probability of each label at each position.

    Returns
    -------
    Prediction

    Raises
    ------
    InvalidInputError
        If `sequence` is empty, too long, DNA or RNA, or has an invalid symbol.
    NoPathError
        If no topology satisfies the constraints.

    Examples
    --------
    >>> prediction = kbest.topology.predict("MKWVTFISLLFLFSSAYSRGVFRRDAHKSEVAHRFKDLGEENFKALVLIAFAQYLQQCPF")
    >>> prediction.signal_peptide, prediction.cleavage, prediction.helices
    (True, 18, ())
    """
    predictor = Predictor(load_model(model), alternatives, signal_peptide, posteriors)
    return predictor.decode_protein(predictor.read_protein(sequence, constraints))


@overload
def predict_batch(
    sequences: Iterable[str | bytes], *, on_error: Literal["raise"] = "raise", **options: Unpack[_BatchOptions]
) -> list[Prediction]: ...
@overload
def predict_batch(
    sequences: Iterable[str | bytes], *, on_error: Literal["return"], **options: Unpack[_BatchOptions]
) -> list[Prediction | Exception]: ...
def predict_batch(
    sequences: Iterable[str | bytes],
    *,
    alternatives: int = 4,
    signal_peptide: bool = True,
    constraints: Iterable[LabelConstraints | None] | None = None,
    model: ModelSource = None,
    posteriors: bool = False,
    threads: int | None = None,
    on_error: Literal["raise", "return"] = "raise",
) -> list[Prediction] | list[Prediction | Exception]:
    """Run `predict` on each protein, in parallel. The "esm" model shows a progress bar on a terminal.

    Parameters
    ----------
    sequences : iterable of str or bytes
        The proteins.
    alternatives, signal_peptide, model, posteriors
        As for `predict`.
    constraints : iterable, optional
        The constraints of each protein, or None for a protein without any.
    threads : int, optional
        The number of threads. The default is one for each core.
    on_error : {"raise", "return"}, default "raise"
        Whether a protein's error is raised, or returned at that protein's index.

    Returns
    -------
    list of Prediction
        In input order. With `on_error="return"`, an item may be an exception.

    Raises
    ------
    InvalidInputError, NoPathError
        As `predict` does, with `index` set.
    """
    check_on_error(on_error)
    jobs = list(zip_with_inputs(Inputs(sequences), constraints, "constraints"))
    model = load_model(model)
    predictor = Predictor(model, alternatives, signal_peptide, posteriors)

    def predict_chunk(indices: range) -> list[Prediction | Exception]:
        results = predictor.predict_chunk(jobs[indices.start : indices.stop])
        for index, result in zip(indices, results, strict=True):
            if isinstance(result, Exception) and on_error == "raise":
                raise add_input_index(result, index)
        return results

    shows_progress = uses_language_model(model)
    chunks = _split_indices(len(jobs), resolve_thread_count(threads), 1 if shows_progress else _MAX_CHUNK_SIZE)
    results = itertools.chain.from_iterable(ordered_map(predict_chunk, chunks, threads))
    if shows_progress:
        return list(tqdm(results, total=len(jobs), unit=" proteins", leave=False, disable=None))
    return list(results)


def _split_indices(count: int, thread_count: int, max_size: int) -> Iterator[range]:
    """Split `range(count)` into chunks of decreasing size, so that there are few, yet all threads finish together."""
    start = 0
    while start < count:
        size = min(1 + (count - start) // (_CHUNKS_PER_THREAD * thread_count), max_size)
        yield range(start, start + size)
        start += size


def _catch_input_error[*Arguments, Result](
    function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result | Exception:
    try:
        return function(*arguments)
    except (ValueError, TypeError) as error:
        return error


def _convert_to_bytes(sequence: object) -> bytes:
    if isinstance(sequence, str):
        return sequence.encode(errors="surrogatepass")
    if isinstance(sequence, bytearray | SupportsBytes):  # Biopython's Seq supports bytes.
        return bytes(sequence)
    raise TypeError(f"sequence must be str or bytes, not {type(sequence).__name__}: join its letters into one string")


def _check_protein(residues: bytes) -> None:
    check_not_dna(residues)
    if not residues:
        raise InvalidInputError("the sequence is empty: it needs at least one residue that is not a gap")
    if len(residues) > MAX_RESIDUES:
        raise InvalidInputError(
            f"the sequence has {len(residues):,} residues, but a protein may have at most {MAX_RESIDUES:,}: split it"
        )
