# The column map of a semi-Markov model, whose graph expands each model state into a run of states, one for each
# position of a segment. The runs come first, in order, and the silent states that end the segments follow them.
#
# Masks and state probabilities have one column per model state, so no array has a cell per position and graph state.

from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport int32_t

from kbest._engine.trellis.scores cimport ColumnMap
from kbest._engine.trellis.trellis cimport Trellis


cdef class ExpandedColumnMap(ColumnMap):
    cdef Py_ssize_t n_model_states
    cdef const int32_t* offsets            # (n_model_states + 1,) the first state of each run
    cdef const int32_t* model_state        # (offsets[n_model_states],)
    cdef readonly object run_offsets       # the owner of `offsets`
    cdef readonly object model_states      # the owner of `model_state`


cdef inline bint is_expanded(Trellis trellis) noexcept nogil:
    return (<PyObject*>trellis.column_map).ob_type == <PyTypeObject*>ExpandedColumnMap


cdef inline Py_ssize_t count_model_states(Trellis trellis) noexcept nogil:
    return (<ExpandedColumnMap>trellis.column_map).n_model_states if is_expanded(trellis) else trellis.base.n_states


# Write the sums of `column`, which is indexed by the states of `trellis.graph`, by emitting model state.
cdef void sum_by_model_state(Trellis trellis, const double* column, double* out) noexcept nogil
