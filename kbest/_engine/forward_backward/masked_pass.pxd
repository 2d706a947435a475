# Steps of a forward or backward pass in which only some states may emit, selected by their role for one label.

cimport cython
from libc.stdint cimport int32_t, uint8_t

from kbest._engine.kernels.driver cimport RecursionDriver
from kbest._engine.kernels.interface cimport ScalingState
from kbest._engine.trellis.trellis cimport Trellis

cdef enum:  # the roles of a state, as bit flags
    OUTSIDE = 1     # it has another label
    OPENING = 2     # it has the label, and is in `segment_starts`
    CONTINUING = 4  # it has the label, and extends a segment that precedes it
    ANY_ROLE = 7


cdef struct StateSelection:
    int32_t label
    int roles


@cython.final
cdef class MaskedPass:
    cdef Trellis trellis
    cdef const uint8_t* starts  # (m,) by state of `trellis.graph`, or NULL
    cdef object starts_owner
    cdef double* selected       # (stride,) the semiring's one for a selected state, and its zero for the others
    cdef StateSelection cached_selection  # this and the next describe `selected`
    cdef double cached_zero
    cdef double* masked_rows
    cdef double* columns

    # Compute `count` columns from position t, in the direction of `driver`, and return the last. It is valid until the
    # next call. `count` is at most 1 in a banded trellis. `pre_emission` may be NULL.
    # With ANY_ROLE, `state` must be that of `driver`.
    cdef const double* advance_columns(
        self, RecursionDriver driver, ScalingState* state, Py_ssize_t t, Py_ssize_t count, StateSelection selection,
        const double* previous, double* pre_emission,
    ) except NULL nogil


cdef inline int get_role(MaskedPass masked, Py_ssize_t state, int32_t label) noexcept nogil:
    if masked.trellis.graph.label[state] != label:
        return OUTSIDE
    return OPENING if masked.starts != NULL and masked.starts[state] else CONTINUING
