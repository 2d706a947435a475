# Runs the Viterbi, forward or backward recursion over a trellis: it fetches rows, and the kernels compute columns.

cimport cython
from libc.stdint cimport int64_t

from kbest._engine.kernels.interface cimport Kernels, ScalingState
from kbest._engine.kernels.weights cimport PackedWeights, Semiring
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.rows cimport RowBuffer
from kbest._engine.trellis.trellis cimport Trellis, Window


@cython.final
cdef class RecursionDriver:                # reusable across inputs
    cdef Kernels kernels
    cdef Graph graph
    cdef PackedWeights packed
    cdef RowBuffer buffer                  # two passes over one trellis in one semiring may share it
    cdef ScalingState state
    cdef Py_ssize_t estimated_ns
    cdef Graph band_graph                  # this and the next two are for banded trellises; see scalar.pxd
    cdef const int64_t* edge_index
    cdef Window last_window

    # Acquires the GIL if any argument has changed, so call it once before releasing the GIL.
    cdef int bind_graph(self, Graph graph, Semiring semiring, bint backward) except -1 nogil
    # Reset `state`. The caller must invalidate `buffer` if the trellis has changed.
    cdef int begin_pass(self, Trellis trellis, double floor) except -1 nogil
    # Load position t into `buffer`, in this semiring. `lookahead` is as in get_emission_row.
    cdef int fetch_rows(self, Trellis trellis, Py_ssize_t t, Py_ssize_t lookahead) except -1 nogil
    # As Kernels.advance_columns. In a backward pass, step 0 is the last position. A banded trellis is processed in log
    # space, and its columns are concatenated windows.
    cdef int advance_columns(
        self, Trellis trellis, Py_ssize_t step, Py_ssize_t count, const double* previous, double* out,
        double* pre_emission,
    ) except -1 nogil
    # Return the Viterbi score or log Z from the `last` column. NaN or +inf means that scaled arithmetic failed.
    cdef double compute_score(self, const double* last, Py_ssize_t length) noexcept nogil
    # The same without the row maxima. Its magnitude determines the loss of precision.
    cdef double compute_unshifted_score(self, const double* last, Py_ssize_t length) noexcept nogil
