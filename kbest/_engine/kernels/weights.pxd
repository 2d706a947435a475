# A graph's weights, packed for the kernels in one semiring and one direction. They are cached on first use.

from kbest._engine.kernels.plan cimport MAX_LANES, Plan, TransitionLayout
from kbest._engine.trellis.graph cimport Graph

cdef enum Semiring:
    MAX_PLUS                               # Viterbi, in log space
    SUM_PRODUCT                            # scaled forward-backward: fast, but it can underflow
    LOG_SUM                                # log-space forward-backward: slow, but it never underflows

cdef enum:
    MAX_SQUARE_STATES = 64


cdef class PackedWeights:                          # the operands of one step of the recursion
    cdef readonly Semiring semiring
    cdef readonly bint backward
    cdef Py_ssize_t n_states, n_edges, stride
    cdef Py_ssize_t column_ns              # estimated nanoseconds per column
    cdef double zero                       # the semiring's zero

    cdef TransitionLayout layout           # None if the graph is used only in banded trellises
    cdef double* weights                   # in the order of `layout`; NULL if the graph is time-varying
    cdef double* tile_extremes             # (tiles, 2, lanes) for MAX_PLUS: each row's minimum and maximum weight
    cdef double* square                    # (m, stride) [target, source] of a small dense graph, or NULL

    cdef double* prologue                  # (m + 1,) column -1, in log space; START is last
    cdef double* entry                     # (stride,) the first column, before its emissions
    cdef double* exit                      # (stride,) the end weights
    cdef double edge_padding[MAX_LANES]    # for the last vector of edges: 0, then -inf past the last edge
    # SUM_PRODUCT subtracts these from the log weights of each step, `entry` and `exit`, to keep them in range.
    cdef double step_shift, entry_shift, exit_shift
    cdef bint decays_slowly                # the graph is complete, and no transition is very improbable
    cdef bint underflows                   # some weight underflowed despite the shift
    cdef bint unbounded                    # the sums may grow without limit, so SUM_PRODUCT cannot be verified


cdef PackedWeights get_packed_weights(Graph graph, Semiring semiring, bint backward)
cdef Plan get_label_plan(Graph graph, Py_ssize_t n_labels)
