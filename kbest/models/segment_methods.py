"""The methods of a model that report on the segments of an input."""

from kbest._engine.kernels import band
from kbest._support.arrays import Array
from kbest._support.checks import as_integer, as_number
from kbest._support.inputs import Input
from kbest.definitions.labels import Label
from kbest.inference.constraints import Constraints
from kbest.inference.decoding import DecodeOptions, Distinct
from kbest.inference.paths import Paths
from kbest.inference.segment_counts import LayerPair, SegmentCount
from kbest.models.state_graph import StateGraph
lazy from kbest._engine.forward_backward.band_segment_counts import MIN_TOLERANCE, compute_band_segment_counts
lazy from kbest._engine.forward_backward.segment_counts import compute_segment_counts


class SegmentMethods(StateGraph):
    """The segment methods of `Model`."""

    def decode_per_segment(
        self,
        x: Input,
        k: int,
        distinct: Distinct = "path",
        *,
        within: float | None = None,
        constraints: Constraints = None,
        count: SegmentCount | None = None,
    ) -> list[Paths]:
        """Find the best alternatives to each segment of the best path, in one pass over the input.

        Parameters
        ----------
        x, distinct, within, constraints, count
            As for `decode`.
        k : int
            The number of paths for each segment, including the best path.

        Returns
        -------
        list of Paths
            For each (label, start, stop) in the best path's `segments`, the result of `decode` with
            `local=range(start, stop)`. The results share the input and the best path's states.

        Raises
        ------
        InvalidInputError, NoPathError
            If `x` is invalid, or has no path.

        Examples
        --------
        >>> chain = kbest.Chain(np.zeros((2, 2)), labels="ab")
        >>> [paths.labellings for paths in chain.decode_per_segment([[1, 0], [3, 0], [0, 2]], 2)]
        [['aab', 'bab'], ['aab', 'aaa']]
        """
        options = DecodeOptions(self._paths_factory, as_integer(k, "k", 1), "lazy", distinct, within, False, True)
        return options.decode_per_segment(self._build_trellis(x, constraints, count, True))

    def segment_counts(
        self,
        x: Input,
        label: Label,
        *,
        constraints: Constraints = None,
        by_first_label: bool = False,
        tolerance: float = 1e-17,
    ) -> Array:
        """Compute the posterior distribution of the number of segments with one label.

        Parameters
        ----------
        x, constraints
            As for `decode`.
        label : str or int
            The label whose segments are counted.
        by_first_label : bool, default False
            Return the joint distribution with the label of the first position.
        tolerance : float, default 1e-17
            At each position, the lowest and highest counts are pruned while their probability is below it.

        Returns
        -------
        ndarray, shape (counts,) or (len(label_names), counts)
            The probability of 0, 1, 2, ... segments.

        Raises
        ------
        InvalidInputError, NoPathError
            If `x` is invalid, or has no path.
        """
        if not 0 <= as_number(tolerance, "tolerance") < 1:
            raise ValueError(f"tolerance must be at least 0 and below 1, not {tolerance}")
        trellis, label_index = self._build_trellis(x, constraints), self._label_encoder.get_label_index(label)
        if band.is_bandable(trellis) and tolerance >= MIN_TOLERANCE:
            return compute_band_segment_counts(trellis, label_index, self.segment_starts, tolerance, by_first_label)
        joint = compute_segment_counts(
            trellis, label_index, LayerPair.from_graph(trellis.graph, label_index, self._label_encoder), tolerance
        )
        return joint if by_first_label else joint.sum(axis=0)
