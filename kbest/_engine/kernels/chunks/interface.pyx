"""The abstract base class of the chunk kernels; see interface.pxd."""


cdef class ChunkKernels:
    cdef void advance_viterbi(
        self, ViterbiLanes* lanes, const LaneRows* rows, double* pointers, double* gaps
    ) noexcept nogil:
        pass

    cdef void trace_back(
        self, Py_ssize_t n_states, TracebackLanes* lanes, const double* pointers, const double* gaps
    ) noexcept nogil:
        pass

    cdef void advance_sums(
        self, SumLanes* lanes, const LaneRows* rows, Py_ssize_t count, bint backward, double* emissions, double* columns
    ) noexcept nogil:
        pass

    cdef void compute_posteriors(
        self, SumLanes* lanes, Py_ssize_t count, double* emissions, const double* columns, double** outputs
    ) noexcept nogil:
        pass

    cdef void add_outer_products(
        self, Py_ssize_t n_states, Py_ssize_t count, const double* left, const double* right, double* products
    ) noexcept nogil:
        pass

    cdef void exponentiate(self, double* values, Py_ssize_t count) noexcept nogil:
        pass
