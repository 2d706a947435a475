from kbest._engine.forward_backward.forward cimport ForwardBackward
from kbest._engine.kernels.plan cimport Plan
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.trellis cimport Trellis


cdef class Posteriors(ForwardBackward):  # reusable across inputs and graphs
    cdef double** results                # one per input; set to NULL if the input fails
    cdef Py_ssize_t width
    cdef bint by_label
    cdef Graph plan_graph                # the graph of `label_plan`
    cdef Plan label_plan
    cdef double* sums

    cdef int bind_label_plan(self, Graph graph) except -1
    cdef int compute_input(self, Trellis trellis, Py_ssize_t index) except -1 nogil

    # Call this before releasing the GIL, so that `fill_label_posteriors` does not acquire it.
    cdef int bind_labels(self, Trellis trellis) except -1
    # Write the (n, labels) posteriors to `out`. It raises an error if there is no path.
    cdef int fill_label_posteriors(self, Trellis trellis, double* out) except -1 nogil
