"""Ranks the topologies of a protein from its scores, and decodes the labelling of each.

A protein takes about ten passes of the engine. They run in one call, which acquires the GIL only to switch graphs.
"""

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_FORMAT, PyBuffer_Release, PyObject_GetBuffer
from cpython.object cimport PyObject, PyObject_GenericSetAttr
from libc.math cimport INFINITY, exp, log
from libc.stdint cimport int32_t
from libc.string cimport memchr, memset

from kbest._engine.enumeration.accuracy cimport AccuracySearch, get_zero_weight_graph
from kbest._engine.forward_backward.posteriors cimport Posteriors
from kbest._engine.kernels.failure cimport diagnose_failure
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.large_scores cimport has_large_cell
from kbest._engine.trellis.scores cimport RowIndex, ScoreMatrix
from kbest._engine.trellis.trellis cimport Trellis

import numpy as np

from kbest.topology.chunked_decoding import ChunkedDecoder
from kbest.topology.labels import HELIX, LABELS, OUTSIDE
from kbest.topology.prediction import Prediction, Topology

include "tabulation.pxi"
include "component_passes.pxi"

MAX_UNCHUNKED_CROSSINGS = 48  # more than in any known natural protein
MIN_DUAL_HELICES = 3          # With fewer, two probable orientations usually mean weak evidence for either.
MIN_DUAL_PROBABILITY = 0.1

cdef enum:
    MAX_COMPONENTS = 3  # helical proteins, barrels and hairpins

cdef double CLEAVAGE_BONUS = 1000  # exceeds any gain in expected accuracy from moving the cleavage site
cdef char HELIX_SYMBOL = ord(HELIX)
cdef object create_instance = object.__new__


cdef struct Candidate:
    double probability
    PyObject* passes        # the ComponentPasses of its component
    Py_ssize_t first_label, crossing_count
    Py_ssize_t cleavage     # set by `decode_labelling`; 0 without a signal peptide


cdef struct Ranking:        # the most probable candidates, in descending order
    Candidate* candidates
    Py_ssize_t size, max_size


@cython.final
cdef class TopologyDecoder:
    """Predicts one protein at a time, and reuses its buffers. It must not be shared between threads."""

    cdef list components                   # of ComponentPasses
    cdef Py_ssize_t column_count           # of the scores
    cdef bint allows_signal, with_posteriors
    cdef Py_ssize_t max_unchunked_crossings, min_dual_helices
    cdef double min_dual_probability
    cdef Posteriors posteriors
    cdef AccuracySearch search
    cdef double* gains                     # (length, labels)
    cdef int32_t* labels                   # (length,)

    # The current protein.
    cdef object scores, mask
    cdef Py_ssize_t length
    cdef double log_z
    cdef PyObject* feasible[MAX_COMPONENTS]  # the components that have a path, in descending order of probability
    cdef Py_ssize_t feasible_count
    cdef Ranking ranking, mature_ranking
    cdef char* labellings                  # (ranking.size, length)
    cdef dict chunked_decoders

    def __init__(self, components, topology_count, bint allows_signal, bint with_posteriors):
        if not 0 < len(components) <= MAX_COMPONENTS or topology_count < 1:
            raise ValueError(f"expected 1 to {MAX_COMPONENTS} components, and a topology_count of at least 1")
        self.components = [ComponentPasses(component) for component in components]
        self.column_count = max([(<ComponentPasses>passes).reader.source.n_columns for passes in self.components])
        self.ranking.max_size, self.mature_ranking.max_size = min(topology_count, 1 << 30), 2
        self.allows_signal, self.with_posteriors = allows_signal, with_posteriors
        self.max_unchunked_crossings, self.min_dual_helices = MAX_UNCHUNKED_CROSSINGS, MIN_DUAL_HELICES
        self.min_dual_probability = MIN_DUAL_PROBABILITY
        self.posteriors, self.search, self.chunked_decoders = Posteriors(), AccuracySearch(), {}

    def __dealloc__(self):
        release_array(self.gains)
        release_array(self.labels)
        release_array(self.labellings)
        release_array(self.ranking.candidates)
        release_array(self.mature_ranking.candidates)

    def decode(self, scores, mask):
        """Return the Prediction for the paths that satisfy `mask`, which covers all the model's states, or is None."""
        cdef Py_ssize_t i, cleavage
        cdef double signal_probability = 0, cleavage_probability = 0
        cdef bint is_dual
        cdef ScoreMatrix matrix = describe_scores(scores, self.column_count)
        self.scores, self.mask, self.length = scores, mask, len(scores)
        self.chunked_decoders.clear()
        self.bind_inputs(&matrix)
        with nogil:
            if has_large_cell(&matrix, matrix.cells, self.length * matrix.n_columns):
                with gil:
                    self.bind_inputs(NULL)
            self.run_forward_passes()
            self.rank_topologies(&self.ranking, True)
            if not self.ranking.size:  # the probabilities are NaN
                with gil:
                    raise diagnose_failure((<ComponentPasses>self.feasible[0]).trellis)
            reserve_capacity(&self.labellings, self.ranking.size, self.length)
            for i in range(self.ranking.size):
                self.decode_labelling(&self.ranking.candidates[i], self.labellings + i * self.length)
            is_dual, cleavage = self.is_dual(), self.ranking.candidates[0].cleavage
            if self.allows_signal:
                signal_probability = self.compute_signal_probability(True)
            if cleavage:
                cleavage_probability = self.compute_cleavage_probability(cleavage)
        prediction = self.create_topology(Prediction, 0)
        alternatives = tuple([self.create_topology(Topology, i) for i in range(1, self.ranking.size)])
        set_field(prediction, "alternatives", alternatives)
        set_field(prediction, "dual", is_dual)
        set_field(prediction, "posteriors", self.compute_label_posteriors() if self.with_posteriors else None)
        set_field(prediction, "signal_probability", signal_probability)
        set_field(prediction, "cleavage_probability", cleavage_probability if cleavage else None)
        return prediction

    cdef int bind_inputs(self, const ScoreMatrix* matrix) except -1:
        cdef ComponentPasses passes
        self.feasible_count = 0
        for passes in self.components:
            passes.bind_input(self.scores, matrix, self.mask)
            self.feasible[self.feasible_count] = <PyObject*>passes
            self.feasible_count += 1
        return 0

    cdef int run_forward_passes(self) except -1 nogil:
        """Set `log_z` and the probability of each component, and sort and filter `feasible`."""
        cdef PyObject** feasible = self.feasible
        cdef Py_ssize_t i, j
        cdef double total = 0
        for i in range(self.feasible_count):
            (<ComponentPasses>feasible[i]).run_forward_pass(self.allows_signal)
            for j in range(i, 0, -1):
                if (<ComponentPasses>feasible[j]).log_z > (<ComponentPasses>feasible[j - 1]).log_z:
                    feasible[j], feasible[j - 1] = feasible[j - 1], feasible[j]
        cdef double maximum = (<ComponentPasses>feasible[0]).log_z
        if maximum == -INFINITY:
            with gil:
                raise diagnose_failure((<ComponentPasses>feasible[0]).trellis)
        while (<ComponentPasses>feasible[self.feasible_count - 1]).log_z == -INFINITY:
            self.feasible_count -= 1
        for i in range(self.feasible_count):
            total += exp((<ComponentPasses>feasible[i]).log_z - maximum)
        for i in range(self.feasible_count):
            (<ComponentPasses>feasible[i]).probability = exp((<ComponentPasses>feasible[i]).log_z - maximum) / total
        self.log_z = maximum + log(total)
        return 0

    cdef int rank_topologies(self, Ranking* ranking, bint includes_signal) except -1 nogil:
        cdef int level, i
        for level in range(TOLERANCE_COUNT):
            ranking.size = 0
            for i in range(self.feasible_count):
                if (<ComponentPasses>self.feasible[i]).probability > get_threshold(ranking):
                    add_candidates(ranking, <ComponentPasses>self.feasible[i], level, includes_signal)
            if get_threshold(ranking) > MIN_RELIABLE_PROBABILITY:
                break
        return 0

    cdef bint is_dual(self) except -1 nogil:
        """Test the rule of `Prediction.dual`. Disabling signal peptides only renormalizes the other topologies."""
        if count_helices(&self.ranking.candidates[0]) < self.min_dual_helices:
            return False
        self.rank_topologies(&self.mature_ranking, False)
        cdef Candidate* top = self.mature_ranking.candidates
        return (
            self.mature_ranking.size == 2 and self.min_dual_helices <= count_helices(top) == count_helices(top + 1)
            and top[1].probability >= self.min_dual_probability * self.compute_signal_probability(False)
        )

    cdef double compute_signal_probability(self, bint has_signal) except -1 nogil:
        """Return the probability that a path has a signal peptide, or with `has_signal` false, that it has none."""
        cdef double total = 0, term
        cdef Py_ssize_t i
        for i in range(self.feasible_count):
            term = (<ComponentPasses>self.feasible[i]).sum_cached_joint(has_signal)
            if term > MIN_RELIABLE_PROBABILITY:
                total += term
            elif is_significant(<ComponentPasses>self.feasible[i], total):
                total += (<ComponentPasses>self.feasible[i]).compute_probability(
                    0 if has_signal else NO_POSITION, NO_POSITION if has_signal else 0
                )
        return min(total, 1.0)

    cdef double compute_cleavage_probability(self, Py_ssize_t cleavage) except -1 nogil:
        """Return the probability of a signal peptide that has exactly `cleavage` residues."""
        cdef double total = 0
        cdef Py_ssize_t i
        for i in range(self.feasible_count):
            if is_significant(<ComponentPasses>self.feasible[i], total):
                total += (<ComponentPasses>self.feasible[i]).compute_probability(cleavage - 1, cleavage)
        return min(total, 1.0)

    cdef int decode_labelling(self, Candidate* topology, char* labelling) except -1 nogil:
        """Write the labelling of maximum expected accuracy, given `topology` and its most probable cleavage site."""
        cdef Py_ssize_t label_count = (<ComponentPasses>topology.passes).label_count, t
        cdef const char* symbols = (<ComponentPasses>topology.passes).symbols
        cdef const char* is_signal_label = (<ComponentPasses>topology.passes).is_signal_label
        cdef bint has_signal = is_signal_label[topology.first_label], is_decoded
        if not topology.crossing_count and not has_signal:
            memset(labelling, symbols[topology.first_label], self.length)
            return 0
        reserve_capacity(&self.gains, self.length * label_count, sizeof(double))
        reserve_capacity(&self.labels, self.length, sizeof(int32_t))
        with gil:
            is_decoded = topology.crossing_count > self.max_unchunked_crossings and self.decode_in_chunks(topology)
            if not is_decoded:
                self.bind_topology(topology)
        if not is_decoded:
            self.posteriors.fill_label_posteriors(self.search.trellis, self.gains)
            if has_signal:
                add_cleavage_bonus(self.gains, self.length, label_count, is_signal_label)
            self.search.decode_labels(self.gains, self.log_z, self.labels)
        for t in range(self.length):
            labelling[t] = symbols[self.labels[t]]
        while topology.cleavage < self.length and is_signal_label[self.labels[topology.cleavage]]:
            topology.cleavage += 1
        return 0

    cdef int bind_topology(self, Candidate* topology) except -1:
        """Bind `posteriors` and `search` to the paths that have `topology`."""
        cdef ComponentPasses passes = <ComponentPasses>topology.passes
        cdef object key = topology.crossing_count * passes.label_count + topology.first_label
        cdef tuple graphs = passes.product_graphs.get(key)
        if graphs is None:
            graph = passes.component.get_product_graph(passes.trellis, topology.first_label, topology.crossing_count)
            graphs = graph, get_zero_weight_graph(graph)
            if topology.crossing_count <= self.max_unchunked_crossings:
                passes.product_graphs[key] = graphs
        cdef Trellis trellis = passes.trellis.clone()
        trellis.graph = graphs[0]
        self.posteriors.bind_labels(trellis)
        return self.search.bind_trellis(trellis, graphs[1])

    cdef bint decode_in_chunks(self, Candidate* topology) except -1:
        """Fill `labels`. Return False if the anchors of the chunks forbid `topology`."""
        component = (<ComponentPasses>topology.passes).component
        cdef tuple key = (component, topology.first_label)
        if key not in self.chunked_decoders:
            mask = None if self.mask is None else component.select_states(self.mask)
            first_label = component.labels[topology.first_label]
            self.chunked_decoders[key] = ChunkedDecoder(component, self.scores, mask, first_label)
        labelling = self.chunked_decoders[key].decode_labelling(topology.crossing_count)
        cdef Py_ssize_t t
        for t in range(0 if labelling is None else self.length):
            self.labels[t] = component.labels.index(labelling[t])
        return labelling is not None

    cdef object create_topology(self, result_type, Py_ssize_t rank):
        """Return the result of `Topology.from_labelling`, which would double the time for which the GIL is held."""
        cdef Candidate topology = self.ranking.candidates[rank]
        cdef const char* symbols = self.labellings + rank * self.length
        cdef str labelling = symbols[:self.length].decode("ascii")
        cdef list helices = []
        cdef const char* end = symbols + self.length
        cdef const char* stop = symbols
        cdef const char* start
        while (start := <const char*>memchr(stop, HELIX_SYMBOL, end - stop)) != NULL:
            stop = start
            while stop < end and stop[0] == HELIX_SYMBOL:
                stop += 1
            helices.append((start - symbols, stop - symbols))
        result = create_instance(result_type)
        set_field(result, "labelling", labelling)
        set_field(result, "helices", tuple(helices))
        set_field(result, "n_terminus", labelling[topology.cleavage] if topology.cleavage < self.length else OUTSIDE)
        set_field(result, "signal_peptide", topology.cleavage > 0)
        set_field(result, "cleavage", topology.cleavage if topology.cleavage else None)
        set_field(result, "probability", topology.probability)
        return result

    cdef dict compute_label_posteriors(self):
        """Return the probability of each label at each residue."""
        cdef dict posteriors = {label: np.zeros(self.length) for label in LABELS}
        cdef ComponentPasses passes
        cdef Py_ssize_t i, column, t
        cdef double* out
        for i in range(self.feasible_count):
            passes = <ComponentPasses>self.feasible[i]
            self.posteriors.bind_labels(passes.trellis)
            with nogil:
                reserve_capacity(&self.gains, self.length * passes.label_count, sizeof(double))
                self.posteriors.fill_label_posteriors(passes.trellis, self.gains)
            for column, label in enumerate(passes.component.labels):
                out = <double*>get_data_pointer(posteriors[label])
                for t in range(self.length):
                    out[t] += passes.probability * self.gains[t * passes.label_count + column]
        return posteriors


cdef ScoreMatrix describe_scores(scores, Py_ssize_t column_count) except *:
    cdef Py_buffer view
    PyObject_GetBuffer(scores, &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)
    try:
        if view.ndim != 2 or view.format[0] not in b"df" or not view.shape[0] or view.shape[1] < column_count:
            raise ValueError(f"the scores must be floats of shape (n, {column_count}), not {scores.shape}")
        return ScoreMatrix(
            <char*>view.buf, NULL, RowIndex(NULL, NULL, NULL), view.shape[1] * view.itemsize, view.itemsize,
            view.shape[1], view.itemsize == sizeof(float), False,
        )
    finally:
        PyBuffer_Release(&view)


cdef inline int set_field(result, name, value) except -1:
    """Set a field of a frozen dataclass, as its `__init__` does."""
    return PyObject_GenericSetAttr(result, name, value)


cdef inline bint is_significant(ComponentPasses passes, double total) noexcept nogil:
    """Return whether a term from this component could exceed the rounding error of `total`."""
    return total + passes.probability > total


cdef inline Py_ssize_t count_helices(Candidate* topology) noexcept nogil:
    return topology.crossing_count if (<ComponentPasses>topology.passes).is_helical else 0


cdef inline double get_threshold(const Ranking* ranking) noexcept nogil:
    """Return the probability that a candidate must exceed to enter `ranking`."""
    return ranking.candidates[ranking.size - 1].probability if ranking.size == ranking.max_size else 0


cdef int add_candidates(Ranking* ranking, ComponentPasses passes, int level, bint includes_signal) except -1 nogil:
    """Insert the topologies of one component. Of two with equal probability, the first inserted ranks higher."""
    cdef const Joint* joint = passes.get_joint(level)
    cdef Py_ssize_t label, count, index
    cdef double probability
    for label in range(passes.label_count):
        for count in range(joint.width if includes_signal or not passes.is_signal_label[label] else 0):
            probability = min(passes.probability * joint.probabilities[label * joint.width + count], 1.0)
            if probability > get_threshold(ranking):
                ranking.size = min(ranking.size + 1, ranking.max_size)
                reserve_capacity(&ranking.candidates, ranking.size, sizeof(Candidate))
                index = ranking.size - 1
                while index and ranking.candidates[index - 1].probability < probability:
                    ranking.candidates[index] = ranking.candidates[index - 1]
                    index -= 1
                ranking.candidates[index] = Candidate(probability, <PyObject*>passes, label, count, 0)
    return 0


cdef void add_cleavage_bonus(
    double* gains, Py_ssize_t length, Py_ssize_t label_count, const char* is_signal_label
) noexcept nogil:
    """Make the search cleave where the posterior of the signal labels drops most."""
    cdef Py_ssize_t cleavage = 0, t, label
    cdef double previous = 0, max_drop = -INFINITY, current
    for t in range(length + 1):
        current = 0
        for label in range(label_count if t < length else 0):
            if is_signal_label[label]:
                current += gains[t * label_count + label]
        if t and previous - current > max_drop:
            cleavage, max_drop = t, previous - current
        previous = current
    for label in range(label_count):
        for t in range(length if is_signal_label[label] else 0):
            gains[t * label_count + label] += CLEAVAGE_BONUS if t < cleavage else -CLEAVAGE_BONUS
