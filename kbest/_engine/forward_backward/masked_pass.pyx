"""Steps of a pass in which only some states may emit; see masked_pass.pxd."""

cimport cython
from libc.stdint cimport uint8_t

from kbest._engine.kernels.driver cimport RecursionDriver
from kbest._engine.kernels.interface cimport ScalingState
from kbest._engine.kernels.scalar cimport compute_scalar_column
from kbest._engine.kernels.simd cimport LANES, vload, vmul, vstore
from kbest._engine.kernels.weights cimport SUM_PRODUCT
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.rows cimport RowView, get_row
from kbest._engine.trellis.scores cimport RowIndex
from kbest._engine.trellis.trellis cimport Trellis, Window, get_window


@cython.final
cdef class MaskedPass:
    def __init__(self, Trellis trellis, segment_starts):
        """`segment_starts` is None, or uint8 flags by state of the base graph."""
        self.trellis = trellis
        if segment_starts is not None:
            origin = trellis.graph.arrays.origin
            self.starts_owner = segment_starts if origin is None else segment_starts[origin]
            self.starts = <uint8_t*>get_data_pointer(self.starts_owner)

    def __dealloc__(self):
        release_array(self.selected)
        release_array(self.masked_rows)
        release_array(self.columns)

    cdef const double* advance_columns(
        self, RecursionDriver driver, ScalingState* state, Py_ssize_t t, Py_ssize_t count, StateSelection selection,
        const double* previous, double* pre_emission,
    ) except NULL nogil:
        cdef Window window = get_window(self.trellis, t)
        cdef Py_ssize_t step = self.trellis.length - 1 - t if driver.packed.backward else t, j
        cdef RowView rows
        reserve_capacity(&self.columns, count * window.width, sizeof(double))
        if selection.roles == ANY_ROLE:
            driver.advance_columns(self.trellis, step, count, previous, self.columns, pre_emission)
            return self.columns + (count - 1) * window.width
        if self.trellis.windows == NULL:
            rows = mask_rows(self, driver, t, count, selection)
            driver.kernels.advance_columns(
                driver.packed, self.trellis, state, &rows, step, count, previous, self.columns, pre_emission
            )
            return self.columns + (count - 1) * window.width
        compute_scalar_column(
            driver.packed, driver.band_graph, driver.edge_index, self.trellis, t, previous if step else NULL,
            self.columns, pre_emission,
        )
        for j in range(window.low, window.high):
            if not get_role(self, j, selection.label) & selection.roles:
                self.columns[j - window.left] = driver.packed.zero
        return self.columns


cdef const double* select_states(
    MaskedPass self, StateSelection selection, Py_ssize_t stride, double zero
) except NULL nogil:
    cdef StateSelection cached = self.cached_selection
    if selection.label == cached.label and selection.roles == cached.roles and zero == self.cached_zero:
        return self.selected
    cdef Py_ssize_t m = self.trellis.graph.n_states, j
    cdef double one = 0 if zero else 1
    reserve_capacity(&self.selected, stride, sizeof(double))
    for j in range(stride):
        self.selected[j] = one if j < m and get_role(self, j, selection.label) & selection.roles else zero
    self.cached_selection, self.cached_zero = selection, zero
    return self.selected


cdef RowView mask_rows(
    MaskedPass self, RecursionDriver driver, Py_ssize_t t, Py_ssize_t count, StateSelection selection
) except * nogil:
    """Return the emission rows of `count` positions from t, with the semiring's zero for the unselected states."""
    cdef Py_ssize_t direction = -1 if driver.packed.backward else 1, stride = driver.packed.stride, i, j
    cdef Py_ssize_t first = t + 1 - count if driver.packed.backward else t
    cdef bint scaled = driver.packed.semiring == SUM_PRODUCT
    cdef const double* row
    cdef double* out
    reserve_capacity(&self.masked_rows, count * stride, sizeof(double))
    cdef const double* selected = select_states(self, selection, stride, driver.packed.zero)
    for i in range(count):
        if not driver.buffer.rows.first <= t < driver.buffer.rows.stop:
            driver.fetch_rows(self.trellis, t, (count - i) * direction)
        row, out = get_row(&driver.buffer.rows, t), self.masked_rows + (t - first) * stride
        if scaled:
            for j in range(stride // LANES):
                vstore(out + j * LANES, vmul(vload(row + j * LANES), vload(selected + j * LANES)))
        else:
            for j in range(stride):
                out[j] = row[j] + selected[j]
        t += direction
    return RowView(self.masked_rows, RowIndex(NULL, NULL, NULL), first, first + count, stride)
