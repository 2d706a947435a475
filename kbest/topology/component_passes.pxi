# The engine's passes over one component of a model. They run without the GIL, and reuse their buffers across proteins.

cimport cython
from libc.math cimport exp
from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memcpy, memset

from kbest._engine.forward_backward.forward cimport run_forward
from kbest._engine.forward_backward.segment_counts cimport CountLayers
from kbest._engine.kernels.table cimport SCORE_ONLY, CheckpointedTable
from kbest._engine.kernels.weights cimport SUM_PRODUCT
from kbest._engine.support.memory cimport release_array, reserve_capacity
from kbest._engine.trellis.reader cimport Reader
from kbest._engine.trellis.scores cimport RowIndex, ScoreMatrix, SymbolTable, get_row_index
from kbest._engine.trellis.trellis cimport Constraints, Trellis

from kbest.topology.labels import HELIX, SIGNAL_LABELS

cdef enum:
    TOLERANCE_COUNT = 2
    NO_POSITION = -1

# The pass over counts prunes those below this fraction of the mass, so only much larger probabilities are reliable.
# If smaller ones are requested, it runs again with the second tolerance.
cdef double[TOLERANCE_COUNT] TOLERANCES = [1e-20, 1e-150]
cdef double MIN_RELIABLE_PROBABILITY = 1e-14


cdef struct Joint:  # P(first label, crossing count), given the component
    double* probabilities  # (labels, width)
    Py_ssize_t width       # 0 until it is computed


cdef struct MaskBuffers:
    uint8_t* allowed
    int32_t* rows


@cython.final
cdef class ComponentPasses:
    cdef object component
    cdef Reader reader
    cdef bytes label_data                # owns the next two
    cdef const char* symbols             # of each label
    cdef const char* is_signal_label
    cdef Py_ssize_t label_count
    cdef int32_t crossing_label
    cdef bint is_helical
    cdef dict product_graphs
    cdef SymbolTable table
    cdef CountLayers counts
    cdef CheckpointedTable restricted_table
    cdef MaskBuffers mature_mask, temporary_mask

    # The current protein.
    cdef Trellis source                  # the scores to tabulate, or None if `trellis` reads them directly
    cdef Trellis trellis
    cdef double log_z, probability
    cdef Joint joints[TOLERANCE_COUNT]

    def __init__(self, component):
        builder, labels = component.chain.trellis_builder, component.labels
        self.component, self.reader, self.is_helical = component, builder.reader, component.crossing_label == HELIX
        self.label_count, self.crossing_label = len(labels), labels.index(component.crossing_label)
        self.label_data = labels.encode() + bytes([label in SIGNAL_LABELS for label in labels])
        self.symbols = self.label_data
        self.is_signal_label = self.symbols + self.label_count
        self.table, self.counts = SymbolTable.__new__(SymbolTable), CountLayers(component.layers)
        self.restricted_table, self.product_graphs = CheckpointedTable(), component.product_graphs
        self.counts.table.bind_graph(self.reader.graph, SUM_PRODUCT)
        self.restricted_table.bind_graph(self.reader.graph, SUM_PRODUCT)

    def __dealloc__(self):
        cdef int level
        for level in range(TOLERANCE_COUNT):
            release_array(self.joints[level].probabilities)
        release_array(self.mature_mask.allowed)
        release_array(self.mature_mask.rows)
        release_array(self.temporary_mask.allowed)
        release_array(self.temporary_mask.rows)

    cdef int bind_input(self, scores, const ScoreMatrix* matrix, mask) except -1:
        """`matrix` describes `scores` if the caller checks that none is large or NaN. If NULL, they are validated."""
        if matrix == NULL:
            self.trellis = self.reader.read(scores, False)
        else:
            self.trellis = self.reader.create_trellis(len(scores))
            self.trellis.owner, self.trellis.matrix = scores, matrix[0]
        self.source = None
        if self.is_helical and can_tabulate(self.trellis):  # most proteins need only two passes over a barrel's states
            self.source, self.trellis = self.trellis, self.trellis.clone()
            self.trellis.column_map = self.table
        if mask is not None:
            self.trellis = self.trellis.with_mask(self.component.select_states(mask))
        return 0

    cdef int run_forward_pass(self, bint allows_signal) except -1 nogil:
        cdef int level
        for level in range(TOLERANCE_COUNT):
            self.joints[level].width = 0
        if self.source is not None:
            fill_table(self.trellis, self.source, self.restricted_table.driver)
        if not allows_signal:
            self.restrict_signal(&self.mature_mask, NO_POSITION, 0)
        self.counts.run_forward_pass(self.trellis)
        self.log_z = self.counts.log_z + self.trellis.matrix_offset
        return 0

    cdef const Joint* get_joint(self, int level) except NULL nogil:
        cdef double tolerance = TOLERANCES[level] / max(self.probability, MIN_RELIABLE_PROBABILITY)
        if not self.joints[level].width:
            self.joints[level].width = self.counts.count_segments(
                self.trellis, self.trellis, self.crossing_label, tolerance, &self.joints[level].probabilities
            )
        return &self.joints[level]

    cdef double sum_cached_joint(self, bint has_signal) noexcept nogil:
        """Return the probability of the paths with or without a signal peptide, or 0 if no counts are cached."""
        cdef Joint joint = self.joints[0]
        cdef Py_ssize_t label, count
        cdef double total = 0
        for label in range(self.label_count):
            for count in range(joint.width if self.is_signal_label[label] == has_signal else 0):
                total += joint.probabilities[label * joint.width + count]
        return self.probability * total

    cdef double compute_probability(self, Py_ssize_t signal_position, Py_ssize_t mature_position) except -1 nogil:
        """Return the probability of the paths that `restrict_signal` allows."""
        cdef Constraints original = self.trellis.constraints
        self.restrict_signal(&self.temporary_mask, signal_position, mature_position)
        cdef double log_z = run_forward(self.restricted_table, self.counts.upper_table, self.trellis, SCORE_ONLY)
        self.trellis.constraints = original
        return self.probability * exp(log_z - self.counts.log_z)

    cdef int restrict_signal(
        self, MaskBuffers* mask, Py_ssize_t signal_position, Py_ssize_t mature_position
    ) except -1 nogil:
        """Constrain one position of `trellis` to be in a signal peptide, and another not to be, if they exist."""
        cdef Py_ssize_t n = self.trellis.length, m = self.trellis.graph.n_states, row_count = 1, is_signal, t, j
        cdef Constraints* constraints = &self.trellis.constraints
        cdef const int32_t* label = self.trellis.graph.label
        reserve_capacity(&mask.rows, n, sizeof(int32_t))
        for t in range(n):
            mask.rows[t] = 0 if constraints.mask == NULL else get_row_index(&constraints.rows, t)
            row_count = max(row_count, mask.rows[t] + 1)
        reserve_capacity(&mask.allowed, row_count + 2, m)
        if constraints.mask == NULL:
            memset(mask.allowed, True, m)
        else:
            memcpy(mask.allowed, constraints.mask, row_count * m)
        for is_signal in range(2):
            t = signal_position if is_signal else mature_position
            if 0 <= t < n:
                for j in range(m):
                    mask.allowed[(row_count + is_signal) * m + j] = (
                        mask.allowed[mask.rows[t] * m + j] and label[j] >= 0
                        and self.is_signal_label[label[j]] == is_signal
                    )
                mask.rows[t] = row_count + is_signal
        constraints.mask, constraints.rows = mask.allowed, RowIndex(NULL, NULL, mask.rows)
        return 0
