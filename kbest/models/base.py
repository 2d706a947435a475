"""The methods that HMM and Chain share, written once over a trellis."""

import os
from collections.abc import Iterable, Iterator
from typing import Literal, cast, get_args

lazy from numpy.typing import ArrayLike

from kbest._engine.enumeration.accuracy import decode_max_accuracy
from kbest._engine.forward_backward import forward
from kbest._engine.forward_backward.one_best import decode_one_best
from kbest._engine.forward_backward.posteriors import compute_posteriors
from kbest._engine.kernels import band
from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array, as_floats, raise_on_invalid
from kbest._support.checks import as_integer, check_choice
from kbest._support.inputs import Input, PreparedInput, get_input_length
from kbest._support.limits import MAX_LENGTH
from kbest._support.threads import run_on_threads
from kbest.definitions.labels import Label, Labelling
from kbest.inference.constraints import Constraints, Mask, encode_labelling, make_labelling_mask, make_mask
from kbest.inference.decoding import (
    DecodeMethod,
    DecodeOptions,
    Distinct,
    PathIterator,
    Seed,
    check_sample_memory,
    draw_paths,
)
from kbest.inference.paths import Path, Paths
from kbest.inference.segment_counts import SegmentCount
from kbest.models.batch_methods import BatchMethods, PosteriorAxis
from kbest.models.segment_methods import SegmentMethods
lazy from kbest._engine.forward_backward.band_annotation import annotate_in_band
lazy from kbest._engine.streaming.filtering import compute_filtered
lazy from kbest.inference.stream import Stream
lazy from kbest.persistence import StorableModel, save_model

AnnotateMethod = Literal["optimal_accuracy", "one_best", "viterbi", "posterior"]


class Model(BatchMethods, SegmentMethods):
    """The base of `HMM` and `Chain`. Models are immutable, picklable, and safe to share between threads.

    In shapes, n is the number of positions and m the number of states. Scores are natural logs.

    Attributes
    ----------
    n_states : int
    states, labels : tuple
        The name and the label of each state.
    label_names : tuple
        Each label once, in order of first appearance.
    silent : ndarray of bool, shape (m,)
    edges : tuple of ndarray
        The sources and the targets of the transitions.
    """

    def decode(
        self,
        x: Input,
        k: int | None = None,
        *,
        method: DecodeMethod = "lazy",
        distinct: Distinct = "path",
        local: bool | range = False,
        within: float | None = None,
        extra: bool = False,
        constraints: Constraints = None,
        count: SegmentCount | None = None,
        threads: int | None = None,
    ) -> Paths:
        """Find the k best paths, or all paths if there are fewer.

        Parameters
        ----------
        x : str, iterable or array_like
            One input: symbols or observations for an `HMM`, and (n, m) log scores for a `Chain`.
        k : int, optional
            The number of paths. By default 1, or with `within`, all that qualify.
        method : {"lazy", "tree", "matrix", "no_backtrack"}, default "lazy"
            The last three are the thesis's slower list Viterbi decoders. "no_backtrack" returns only scores.
        distinct : {"path", "labelling", "output"}, default "path"
            With "labelling" or "output", return the best path of each of the k best labellings or outputs. An output
            is the sequence of a path's segment labels, whatever their boundaries.
        local : bool or range, default False
            Return the best path, and then those that differ from it in exactly one interval. With a range, that
            interval must overlap it. With `distinct`, return the best such path of each other labelling or output.
        within : float, optional
            Keep only the paths at most this many nats below the best.
        extra : bool, default False
            With a list Viterbi method, continue beyond k while the next path is certain.
        constraints : mapping, array_like or Mask, optional
            {position or range: label or set of labels}, or an (n, m) boolean array of the allowed states.
            Other paths are excluded.
        count : SegmentCount, optional
            Keep only the paths with that number of segments of a label.
        threads : int, optional
            The number of threads for a long input. By default, every available CPU. The result does not depend on it.

        Returns
        -------
        Paths
            Best first.

        Raises
        ------
        InvalidInputError
            If `x` is invalid.
        NoPathError
            If no path exists.
        MemoryError
            If the paths exceed the available memory.

        Examples
        --------
        >>> coins = kbest.HMM([[0.9, 0.1], [0.2, 0.8]], [[0.5, 0.5], [0.9, 0.1]], alphabet="HT", labels="FL")
        >>> coins.decode("HHHT", 2).labellings
        ['LLLF', 'FFFF']
        """
        options = DecodeOptions(self._paths_factory, k, method, distinct, within, extra, local)
        trellis = run_on_threads(threads, get_input_length(x), self._build_trellis, x, constraints, count, True)
        return run_on_threads(threads, trellis.length, options.decode_single, trellis)

    def iter_paths(
        self,
        x: Input,
        *,
        distinct: Distinct = "path",
        local: bool | range = False,
        within: float | None = None,
        constraints: Constraints = None,
        count: SegmentCount | None = None,
    ) -> Iterator[Path]:
        """Iterate over the paths in the order of `decode`, without choosing k in advance.

        Parameters
        ----------
        x, distinct, local, within, constraints, count
            As for `decode`.

        Returns
        -------
        iterator of Path

        Raises
        ------
        InvalidInputError, NoPathError
            If `x` is invalid, or has no path.
        """
        options = DecodeOptions(
            self._paths_factory, 16 if distinct == "path" else 4, "lazy", distinct, within, False, local
        )
        return PathIterator(options, self._build_trellis(x, constraints, count, True))

    def sample_paths(
        self,
        x: Input,
        k: int,
        *,
        replace: bool = True,
        seed: Seed | None = None,
        constraints: Constraints = None,
        count: SegmentCount | None = None,
    ) -> Paths:
        """Draw k paths from P(path | x).

        Parameters
        ----------
        x, constraints, count
            As for `decode`.
        k : int
            The number of samples.
        replace : bool, default True
            If False, the paths are distinct, and there are fewer than k if fewer exist.
        seed : int or Generator, optional
            Passed to `numpy.random.default_rng`.

        Returns
        -------
        Paths
            In the order drawn.

        Raises
        ------
        InvalidInputError, NoPathError
            If `x` is invalid, or has no path.
        """
        check_sample_memory(as_integer(k, "k", 1) if replace else 1, get_input_length(x))
        return self._draw_paths(self._build_trellis(x, constraints, count, True), k, replace, seed)

    def log_likelihood(
        self,
        x: Input,
        *,
        constraints: Constraints = None,
        count: SegmentCount | None = None,
        threads: int | None = None,
    ) -> float:
        """Compute the log of the sum over all paths.

        Parameters
        ----------
        x, constraints, count, threads
            As for `decode`.

        Returns
        -------
        float
            log P(x) for an HMM, log Z for a Chain, and -inf if no path exists.

        Raises
        ------
        InvalidInputError
            If `x` is invalid.
        """
        trellis = run_on_threads(threads, get_input_length(x), self._build_trellis, x, constraints, count)
        return run_on_threads(threads, trellis.length, _compute_log_likelihood, trellis)

    def labelling_log_likelihood(
        self, x: Input, labelling: Iterable[Label] | Mask, *, constraints: Constraints = None
    ) -> float:
        """Compute the log of the sum over the paths with one labelling.

        Parameters
        ----------
        x, constraints
            As for `decode`.
        labelling : str, iterable or Mask
            For each position, a label, a set of labels, or None for any label.

        Returns
        -------
        float
            -inf if no such path exists.

        Raises
        ------
        InvalidInputError
            If `x` is invalid, or `labelling` has an unknown label.
        ValueError
            If their lengths differ.
        """
        trellis = self._build_trellis(x, constraints)
        # A mask has labels times states cells, which is quadratic in the length of a transcript.
        labels = encode_labelling(labelling, self._label_encoder) if band.is_bandable(trellis) else None
        if labels is not None and len(labels) == trellis.length:
            return _compute_log_likelihood(trellis.with_labelling(labels))
        mask = self.labelling_mask(labelling)
        if mask.shape[0] != trellis.length:
            raise ValueError(f"the labelling has {mask.shape[0]} positions, but the input has {trellis.length}")
        return _compute_log_likelihood(trellis.with_mask(mask))

    def posteriors(
        self,
        x: Input,
        *,
        by: PosteriorAxis = "state",
        constraints: Constraints = None,
        count: SegmentCount | None = None,
        threads: int | None = None,
    ) -> Array:
        """Compute P(state at t | x) for each position t.

        Parameters
        ----------
        x, constraints, count, threads
            As for `decode`.
        by : {"state", "label"}, default "state"
            With "label", sum over the states of each label.

        Returns
        -------
        ndarray, shape (n, m) or (n, len(label_names))

        Raises
        ------
        InvalidInputError, NoPathError
            If `x` is invalid, or has no path.
        MemoryError
            If the result exceeds the available memory.

        Examples
        --------
        >>> kbest.Chain(np.zeros((2, 2))).posteriors(np.log([[3, 1]])).round(2).tolist()
        [[0.75, 0.25]]
        """
        length = get_input_length(x)
        self._check_posterior_memory(length, by)
        trellis = run_on_threads(threads, length, self._build_trellis, x, constraints, count)
        return run_on_threads(threads, trellis.length, compute_posteriors, trellis, by == "label")

    def filter(self, x: Input, *, by: PosteriorAxis = "state", constraints: Constraints = None) -> Array:
        """Compute P(state at t | x up to t), ignoring end scores and the constraints after t.

        Parameters
        ----------
        x, by, constraints
            As for `posteriors`.

        Returns
        -------
        ndarray, shape (n, m) or (n, len(label_names))

        Raises
        ------
        InvalidInputError, NoPathError, MemoryError
            As for `posteriors`.
        """
        self._check_posterior_memory(get_input_length(x), by)
        return compute_filtered(self._build_trellis(x, constraints), by == "label")

    def annotate(
        self,
        x: Input,
        *,
        method: AnnotateMethod = "optimal_accuracy",
        constraints: Constraints = None,
        count: SegmentCount | None = None,
        posteriors: ArrayLike | None = None,
    ) -> Labelling:
        """Predict one labelling.

        Parameters
        ----------
        x, constraints, count
            As for `decode`.
        method : {"optimal_accuracy", "one_best", "viterbi", "posterior"}, default "optimal_accuracy"
            "optimal_accuracy" is the legal labelling with the most expected correct positions. "one_best" is Krogh's
            search for the most probable labelling. "viterbi" is the labelling of the best path. "posterior" is the
            most probable label at each position, which may not be a legal labelling.
        posteriors : array_like, shape (n, len(label_names)), optional
            Label posteriors to use instead of the model's, for "optimal_accuracy" and "posterior".

        Returns
        -------
        str or tuple
            A string if every label is one character.

        Raises
        ------
        InvalidInputError, NoPathError
            If `x` is invalid, or has no path.
        """
        check_choice("method", method, get_args(AnnotateMethod))
        if method in ("viterbi", "one_best"):
            if posteriors is not None:
                raise ValueError(f"method={method!r} does not use posteriors: omit them")
            trellis = self._build_trellis(x, constraints, count)
            best = self.decode(trellis)[0]  # raises NoPathError for both methods
            if method == "viterbi":
                return best.labelling
            return self._label_encoder.decode_labels(decode_one_best(trellis))
        if self.n_states < band.MIN_STATES:  # a band needs no array of posteriors
            self._check_posterior_memory(get_input_length(x), "label")
        trellis = self._build_trellis(x, constraints, count)
        if posteriors is None and band.is_bandable(trellis):
            return self._label_encoder.decode_labels(annotate_in_band(trellis, method == "optimal_accuracy"))
        if posteriors is None:
            posteriors = compute_posteriors(trellis, True)
        else:
            posteriors = as_floats(posteriors, "posteriors", (trellis.length, len(self.label_names)))
            raise_on_invalid(posteriors, ~(abs(posteriors) < 1e9), "posteriors", "which is not a probability")
        labels = posteriors.argmax(axis=1) if method == "posterior" else decode_max_accuracy(trellis, posteriors)
        return self._label_encoder.decode_labels(labels)

    def stream(self, k: int = 1, *, max_lag: int | None = None, filtering: bool = False) -> Stream:
        """Create a decoder that takes its input in chunks, and returns states as they become final.

        Parameters
        ----------
        k : int, default 1
            The number of paths.
        max_lag : int, optional
            The maximum number of undecided positions after any push. Older ones are fixed to the best path so far,
            so the result is a legal path with its true score, but may not be the best.
        filtering : bool, default False
            Whether to compute `Stream.filtered`.

        Returns
        -------
        Stream

        Raises
        ------
        ValueError
            If `k` is below 1, or `max_lag` is negative.
        """
        return Stream(self, k, max_lag=max_lag, filtering=filtering)

    def prepare(self, x: Input, *, constraints: Constraints = None) -> PreparedInput:
        """Validate and copy an input once, for several calls.

        Parameters
        ----------
        x, constraints
            As for `decode`.

        Returns
        -------
        PreparedInput
            An opaque object that the methods of this model accept as `x`.

        Raises
        ------
        InvalidInputError
            If `x` is invalid.
        """
        return self._build_trellis(x, constraints, None, True)

    def mask(self, constraints: Constraints, length: int) -> Mask:
        """Convert constraints to a `Mask`, to reuse or to combine with `&`.

        Parameters
        ----------
        constraints : mapping, array_like or Mask
            As for `decode`.
        length : int
            The number of positions.

        Returns
        -------
        Mask

        Raises
        ------
        ValueError
            If a label is unknown, or a position is out of range.
        """
        return make_mask(constraints, as_integer(length, "length", 0, MAX_LENGTH), self._label_encoder)

    def labelling_mask(self, labelling: Iterable[Label] | Mask) -> Mask:
        """Convert a labelling to a `Mask`.

        Parameters
        ----------
        labelling : str, iterable or Mask
            For each position, a label, a set of labels, or None for any label.

        Returns
        -------
        Mask

        Raises
        ------
        InvalidInputError
            If a label is unknown.
        """
        return make_labelling_mask(labelling, self._label_encoder)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as versioned JSON, which `kbest.load` reads.

        Parameters
        ----------
        path : str or path-like
            The output file.

        Raises
        ------
        ValueError
            If the model has a user-defined emission family, which can only be pickled.
        OSError
            If the file cannot be written.
        """
        save_model(cast("StorableModel", self), path)

    def _draw_paths(self, trellis: Trellis, k: int, replace: bool, seed: Seed | None) -> Paths:
        return draw_paths(self._paths_factory, trellis, k, replace, seed)


def _compute_log_likelihood(trellis: Trellis) -> float:
    return forward.compute_log_z(trellis) + trellis.score_offset
