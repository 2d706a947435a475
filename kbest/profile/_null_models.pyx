"""The background model and HMMER's null2 model, for a batch of sequences at a time, without the GIL.

null2 emits the mean of the emissions of a domain's states. A domain's bias is its log-odds under that model, in bits.
"""

cimport cython
from cpython.ref cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.math cimport INFINITY, isnan, log2
from libc.stdint cimport uint8_t
from libc.string cimport memset

from kbest._engine.forward_backward.forward cimport ForwardBackward
from kbest._engine.kernels.failure cimport diagnose_failure
from kbest._engine.kernels.interface cimport ColumnBlock
from kbest._engine.pathset cimport read_state
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.trellis cimport Trellis

import numpy as np


cdef extern from "Python.h" nogil:
    const uint8_t* get_text "(const uint8_t*)PyBytes_AS_STRING"(PyObject* sequence)
    Py_ssize_t get_length "PyBytes_GET_SIZE"(PyObject* sequence)

cdef enum:
    MAX_CODES = 129  # the ASCII characters, and one for the ambiguous residues that a path's bias ignores

DOMAIN_DTYPE = np.dtype([("index", np.intp), ("start", np.intp), ("stop", np.intp), ("bias", float)])

cdef struct Domain:
    Py_ssize_t index, start, stop
    double bias

cdef struct Composition:  # of a domain
    double visits
    double odds_sums[MAX_CODES]  # by symbol, over the visits
    double symbol_counts[MAX_CODES]


@cython.final
@cython.internal
cdef class SymbolPass(ForwardBackward):
    """Computes the expected count of each (code, state). Omitting the edge counts is 1.5 times as fast."""

    cdef double* counts

    def __dealloc__(self):
        release_array(self.counts)

    cdef double count_symbols(self, Trellis trellis, Py_ssize_t code_count) except? -1 nogil:
        """Fill `counts`, whose rows have the graph's stride, and return the log-likelihood."""
        cdef Py_ssize_t size = code_count * trellis.graph.stride, use_log_space
        cdef double log_z
        reserve_capacity(&self.counts, size, sizeof(double))
        for use_log_space in range(2):
            memset(self.counts, 0, size * sizeof(double))
            log_z = self.run_forward_backward(trellis, 0, use_log_space)
            if log_z != INFINITY:
                break
        return log_z

    cdef int consume_block(self, Trellis trellis, Py_ssize_t index, ColumnBlock* block) except -1 nogil:
        self.backward.kernels.count_symbols(trellis, block, 1, self.counts)
        return 0


@cython.final
cdef class NullModels:
    """The null models of a profile with these `match` and `background` emissions. Sequences must be valid.

    `symbol_table` is the alphabet's `build_code_table`.
    """

    cdef const double[:, ::1] odds  # (columns + 1, symbols); the last row is for the insert states
    cdef const double[:, ::1] member_probabilities  # (codes, symbols): the background of each code's members
    cdef double log_probabilities[MAX_CODES]  # by code
    cdef uint8_t codes[256]  # by character
    cdef uint8_t symbols[256]  # by character; the number of symbols if it is ambiguous
    cdef Py_ssize_t symbol_count

    def __init__(self, match, background, alphabet, bytes symbol_table not None):
        members = np.vstack([np.eye(len(alphabet)), alphabet.members()])
        self.odds = np.ascontiguousarray(np.vstack([match / background, np.ones(len(alphabet))]))
        self.member_probabilities, self.symbol_count = members * background, len(alphabet)
        self.codes = [max(code, 0) for code in alphabet.ascii_codes()]
        self.symbols = [min(code, self.symbol_count) for code in symbol_table]
        for code, value in enumerate(np.log(members @ background).tolist()):
            self.log_probabilities[code] = value

    def compute_background_scores(self, list sequences not None):
        """Return the log-likelihood of each of `sequences` under the background."""
        scores = np.zeros(len(sequences))
        cdef double* score = <double*>get_data_pointer(scores)
        cdef Py_ssize_t counts[MAX_CODES]
        cdef Py_ssize_t index, position, code, length, count = len(sequences)
        cdef Py_ssize_t code_count = self.member_probabilities.shape[0]
        cdef PyObject** items = get_items(sequences, bytes)
        cdef const uint8_t* text
        with nogil:
            for index in range(count):
                text, length = get_text(items[index]), get_length(items[index])
                memset(counts, 0, code_count * sizeof(Py_ssize_t))
                for position in range(length):
                    counts[self.codes[text[position]]] += 1
                for code in range(code_count):
                    score[index] += counts[code] * self.log_probabilities[code]
        return scores

    def find_domains(self, states, list sequences not None, Py_ssize_t inner_state_count):
        """Return the sequence index, start, stop and bias of each domain of the paths, as four arrays.

        `states` has the paths of `sequences`, concatenated. A domain is a run of states below `inner_state_count`.
        """
        cdef const char* path = <char*>get_data_pointer(states)
        cdef Py_ssize_t index, position, length, state, start, count = len(sequences), width = states.itemsize
        cdef PyObject** items = get_items(sequences, bytes)
        cdef const uint8_t* text
        cdef Composition composition
        cdef Domain* domains = NULL
        cdef Py_ssize_t domain_count = 0
        try:
            with nogil:
                for index in range(count):
                    text, length, start = get_text(items[index]), get_length(items[index]), -1
                    for position in range(length + 1):
                        state = read_state(path, width, position) if position < length else inner_state_count
                        if state < inner_state_count:
                            if start < 0:
                                start = position
                                memset(&composition, 0, sizeof(Composition))
                            self.add_visits(&composition, state, 1)
                            composition.symbol_counts[self.symbols[text[position]]] += 1
                        elif start >= 0:
                            reserve_capacity(&domains, domain_count + 1, sizeof(Domain))
                            domains[domain_count] = Domain(index, start, position, self.compute_bias(&composition))
                            domain_count, start = domain_count + 1, -1
                    path += width * length
            table = np.frombuffer((<char*>domains)[:domain_count * sizeof(Domain)], DOMAIN_DTYPE)
        finally:
            release_array(domains)
        return table["index"], table["start"], table["stop"], table["bias"].copy()

    def compute_expected_biases(self, list trellises not None, Py_ssize_t inner_state_count):
        """Return the log-likelihood of each input, and the bias from the expected counts of its inner states."""
        results = np.empty((2, len(trellises)))
        cdef double* log_z = <double*>get_data_pointer(results)
        cdef Py_ssize_t index, count = len(trellises)
        cdef PyObject** items = get_items(trellises, Trellis)
        cdef SymbolPass passes = SymbolPass()
        with nogil:
            for index in range(count):
                log_z[index] = passes.count_symbols(<Trellis>items[index], self.member_probabilities.shape[0])
                log_z[count + index] = self.compute_counted_bias(
                    passes.counts, (<Trellis>items[index]).graph.stride, inner_state_count
                )
        for index in range(count):
            if isnan(log_z[index]):
                raise diagnose_failure(trellises[index])
        return results

    cdef double compute_counted_bias(
        self, const double* counts, Py_ssize_t stride, Py_ssize_t state_count
    ) noexcept nogil:
        cdef Composition composition
        cdef Py_ssize_t state, code
        cdef double visits, count
        memset(&composition, 0, sizeof(Composition))
        for state in range(state_count):
            visits = 0
            for code in range(self.member_probabilities.shape[0]):
                count = counts[code * stride + state]
                visits += count
                if code < self.symbol_count:
                    composition.symbol_counts[code] += count
                elif count > 0:
                    self.add_ambiguous_count(&composition, state, code, count)
            self.add_visits(&composition, state, visits)
        return self.compute_bias(&composition)

    cdef void add_ambiguous_count(
        self, Composition* composition, Py_ssize_t state, Py_ssize_t code, double count
    ) noexcept nogil:
        """Divide `count` among the members of `code`, in proportion to the emissions of `state`."""
        cdef const double* odds = self.get_odds(state)
        cdef const double* members = &self.member_probabilities[code, 0]
        cdef double total = 0
        cdef Py_ssize_t symbol
        for symbol in range(self.symbol_count):
            total += odds[symbol] * members[symbol]
        for symbol in range(self.symbol_count if total > 0 else 0):
            composition.symbol_counts[symbol] += count * odds[symbol] * members[symbol] / total

    cdef inline void add_visits(self, Composition* composition, Py_ssize_t state, double visits) noexcept nogil:
        cdef const double* odds = self.get_odds(state)
        cdef Py_ssize_t symbol
        for symbol in range(self.symbol_count):
            composition.odds_sums[symbol] += visits * odds[symbol]
        composition.visits += visits

    cdef double compute_bias(self, const Composition* composition) noexcept nogil:
        cdef double bias = 0
        cdef Py_ssize_t symbol
        for symbol in range(self.symbol_count):
            if composition.odds_sums[symbol] > 0:
                bias += composition.symbol_counts[symbol] * log2(composition.odds_sums[symbol] / composition.visits)
        return bias

    cdef inline const double* get_odds(self, Py_ssize_t state) noexcept nogil:
        return &self.odds[min(state, self.odds.shape[0] - 1), 0]


cdef PyObject** get_items(list items, type item_type) except? NULL:
    """Return the storage of `items`, for use without the GIL. No other thread may have the list."""
    for item in items:
        if type(item) is not item_type:
            raise TypeError(f"expected {item_type.__name__}, not {type(item).__name__}")
    return PySequence_Fast_ITEMS(items)
