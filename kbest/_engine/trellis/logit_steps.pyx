"""Transition weights that are a multinomial logit in covariates, computed one step at a time.

With z = (1, covariates), the logit of edge e is z @ parameters[:, e]. The edges from one state share a softmax.
"""

cimport cython
from libc.math cimport INFINITY, exp, log
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset

from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer
from kbest._engine.trellis.trellis cimport ComputedSteps, StepBuffer

import itertools

import numpy as np

from kbest._support.limits import require_memory

cdef extern from *:
    """
    #define KBEST_MAX_EDGES 16384
    #ifdef _MSC_VER
    #define KBEST_THREAD_LOCAL __declspec(thread)
    #else
    #define KBEST_THREAD_LOCAL __thread
    #endif
    typedef struct { long long serial; Py_ssize_t step; double weights[KBEST_MAX_EDGES]; } CachedRow;
    static KBEST_THREAD_LOCAL CachedRow cached_rows[3];
    """
    enum: KBEST_MAX_EDGES
    ctypedef struct CachedRow:
        long long serial  # of the LogitSteps that computed `weights`; 0 if unused
        Py_ssize_t step
        double* weights
    CachedRow cached_rows[3]  # one for each StepBuffer, and one of scratch

MAX_LOGIT_EDGES = KBEST_MAX_EDGES

cdef object serials = itertools.count(1)


@cython.final
cdef class Logit:
    """The parameters, in the graph's edge order. `log_masses[i]` is added to the weight of each edge from state i."""

    cdef readonly tuple arguments
    cdef tuple buffers
    cdef Py_ssize_t state_count, edge_count, covariate_count
    cdef const int32_t* source      # (E,)
    cdef const int64_t* by_source   # (E,) the edges, grouped by source
    cdef const int64_t* indptr      # (m + 1,) the offset of each group
    cdef const double* parameters   # (1 + c, E)
    cdef const double* log_masses   # (m,)

    def __init__(self, sources, parameters, log_masses):
        sources = np.ascontiguousarray(sources, np.int32)
        parameters, log_masses = np.ascontiguousarray(parameters, float), np.ascontiguousarray(log_masses, float)
        self.arguments = sources, parameters, log_masses
        self.state_count, self.edge_count, self.covariate_count = len(log_masses), len(sources), len(parameters) - 1
        by_source = sources.argsort(kind="stable").astype(np.int64, copy=False)
        indptr = sources[by_source].searchsorted(np.arange(self.state_count + 1)).astype(np.int64, copy=False)
        self.buffers = by_source, indptr
        self.source, self.by_source = <int32_t*>get_data_pointer(sources), <int64_t*>get_data_pointer(by_source)
        self.indptr, self.parameters = <int64_t*>get_data_pointer(indptr), <double*>get_data_pointer(parameters)
        self.log_masses = <double*>get_data_pointer(log_masses)

    cdef inline double compute_logit(self, const double* covariates, Py_ssize_t edge) noexcept nogil:
        cdef double logit = self.parameters[edge]
        cdef Py_ssize_t k
        for k in range(self.covariate_count):
            logit += covariates[k] * self.parameters[(k + 1) * self.edge_count + edge]
        return logit

    cdef void compute_weights(self, const double* covariates, double* out) noexcept nogil:
        cdef Py_ssize_t state, i, edge
        cdef double maximum, total
        for state in range(self.state_count):
            maximum, total = -INFINITY, 0
            for i in range(self.indptr[state], self.indptr[state + 1]):
                edge = self.by_source[i]
                out[edge] = self.compute_logit(covariates, edge)
                maximum = max(maximum, out[edge])
            for i in range(self.indptr[state], self.indptr[state + 1]):
                edge = self.by_source[i]
                out[edge] -= maximum
                total += exp(out[edge]) if out[edge] else 1
            total = self.log_masses[state] - log(total)
            for i in range(self.indptr[state], self.indptr[state + 1]):
                out[self.by_source[i]] += total


@cython.final
cdef class LogitSteps(ComputedSteps):
    """The weights of one input. Row t of the (n, c) `covariates` governs the step into position t.

    `base_edges` maps each edge of a product graph to an edge of `logit`. If `occupancies` is an (n, m) array,
    `add_counts` writes in its row t the weighted posteriors of the sources of the step into position t.
    """

    cdef readonly Logit logit
    cdef readonly object covariates, base_edges
    cdef object occupancy_array
    cdef long long serial
    cdef Py_ssize_t edge_count
    cdef const double* values
    cdef const int64_t* base_edge
    cdef double* occupancies

    def __init__(self, Logit logit not None, covariates, base_edges=None, occupancies=None):
        self.logit, self.serial, self.edge_count = logit, next(serials), logit.edge_count
        self.covariates = np.ascontiguousarray(covariates, float)
        self.values = <double*>get_data_pointer(self.covariates)
        if base_edges is not None:
            self.base_edges, self.edge_count = np.ascontiguousarray(base_edges, np.int64), len(base_edges)
            self.base_edge = <int64_t*>get_data_pointer(self.base_edges)
        if occupancies is not None:
            self.occupancy_array, self.occupancies = occupancies, <double*>get_data_pointer(occupancies)

    def take(self, edges, axis):
        """Select edges, as `ndarray.take` does along the last axis of stored weights."""
        edges = edges if self.base_edges is None else self.base_edges[edges]
        if len(edges) <= KBEST_MAX_EDGES:
            return LogitSteps(self.logit, self.covariates, edges)
        require_memory(8.0 * len(self.covariates) * len(edges), "pass a smaller count, or split the input")
        return compute_logit_weights(self.logit, self.covariates[1:]).take(edges, axis)

    cdef const double* compute_row(self, Py_ssize_t step, StepBuffer buffer) noexcept nogil:
        cdef CachedRow* row = &cached_rows[<int>buffer]
        if row.serial == self.serial and row.step == step:
            return row.weights
        row.serial, row.step = self.serial, step
        cdef double* weights = row.weights if self.base_edge == NULL else cached_rows[2].weights
        cdef Py_ssize_t e
        self.logit.compute_weights(self.values + (step + 1) * self.logit.covariate_count, weights)
        if self.base_edge != NULL:
            for e in range(self.edge_count):
                row.weights[e] = weights[self.base_edge[e]]
        return row.weights

    cdef void add_counts(self, Py_ssize_t step, const double* posteriors, double scale, double* counts) noexcept nogil:
        """`counts` is (1 + c, E): the sums of the posteriors, and of their products with each covariate."""
        cdef Py_ssize_t m = self.logit.state_count, c = self.logit.covariate_count, k, e
        cdef double factor
        for k in range(1 + c):
            factor = scale * self.values[(step + 1) * c + k - 1] if k else scale
            for e in range(self.edge_count):
                counts[k * self.edge_count + e] += factor * posteriors[e]
        if self.occupancies != NULL:
            memset(self.occupancies + (step + 1) * m, 0, m * sizeof(double))  # the pass may repeat in log space
            for e in range(self.edge_count):
                self.occupancies[(step + 1) * m + self.logit.source[e]] += scale * posteriors[e]


def compute_logit_weights(Logit logit not None, covariates):
    """Return the (n, E) log weights for the (n, c) `covariates`."""
    covariates = np.ascontiguousarray(covariates, float)
    weights = np.empty((len(covariates), logit.edge_count))
    cdef const double* values = <double*>get_data_pointer(covariates)
    cdef double* out = <double*>get_data_pointer(weights)
    cdef Py_ssize_t t, estimated_ns = 0
    for t in range(len(covariates)):
        logit.compute_weights(values + t * logit.covariate_count, out + t * logit.edge_count)
        poll_interrupt(&estimated_ns, 20 * logit.edge_count)
    return weights


def compute_log_normalizer(parameters, covariates, weights, bint with_derivatives):
    """Return the sum over t of weights[t] * logsumexp(z[t] @ parameters), and its gradient and Hessian or None.

    `parameters` is (1 + c, d) for the d edges from one state, and `covariates` is contiguous (n, c). The derivatives
    are with respect to the flattened `parameters`.
    """
    parameters, weights = np.ascontiguousarray(parameters, float), np.ascontiguousarray(weights, float)
    cdef Py_ssize_t width = parameters.shape[0], d = parameters.shape[1], size = width * d
    cdef Py_ssize_t n = len(weights), t, j, k, a, b, estimated_ns = 0
    gradient, scratch = np.zeros(size), np.ones(d + width + size)
    hessian = np.zeros((size * with_derivatives, size))
    cdef const double* parameter = <double*>get_data_pointer(parameters)
    cdef const double* values = <double*>get_data_pointer(covariates)
    cdef const double* weight = <double*>get_data_pointer(weights)
    cdef double* first = <double*>get_data_pointer(gradient)
    cdef double* second = <double*>get_data_pointer(hessian)
    cdef double* probabilities = <double*>get_data_pointer(scratch)
    cdef double* z = probabilities + d
    cdef double* products = z + width  # of z and the probabilities
    cdef double value = 0, maximum, total, term
    with nogil:
        for t in range(n):
            if not weight[t]:
                continue
            memcpy(z + 1, values + t * (width - 1), (width - 1) * sizeof(double))
            maximum, total = -INFINITY, 0
            for j in range(d):
                term = 0
                for k in range(width):
                    term += z[k] * parameter[k * d + j]
                probabilities[j], maximum = term, max(maximum, term)
            for j in range(d):
                probabilities[j] = exp(probabilities[j] - maximum) if probabilities[j] < maximum else 1
                total += probabilities[j]
            value += weight[t] * (maximum + log(total))
            poll_interrupt(&estimated_ns, 20 * d + size * size * with_derivatives)
            if not with_derivatives:
                continue
            for k in range(width):
                for j in range(d):
                    products[k * d + j] = z[k] * probabilities[j] / total
            for k in range(width):
                for j in range(d):
                    a = k * d + j
                    term = weight[t] * products[a]
                    first[a] += term
                    for b in range(a + 1):
                        second[a * size + b] -= term * products[b]
                    for b in range(k + 1):
                        second[a * size + b * d + j] += term * z[b]
        for a in range(size * with_derivatives):
            for b in range(a):
                second[b * size + a] = second[a * size + b]
    return (value, gradient, hessian) if with_derivatives else (value, None, None)
