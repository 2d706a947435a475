"""The loops of the M step. On a small model, each is many times faster than its NumPy form."""

cimport cython
from libc.math cimport INFINITY

from kbest._engine.support.memory cimport release_array, reserve_capacity

include "../_engine/support/arrays.pxi"

cdef double MIN_STATISTIC = 1e-200  # statistics this small may have lost precision to underflow

cdef enum:
    PAIRWISE_BLOCK = 64


@cython.final
cdef class Distributions:
    """The layout of a vector that concatenates categorical distributions.

    Its first entries belong to the distributions `groups`, which are below `group_count`. They are followed by
    `row_count` distributions of `width` consecutive entries each.
    """

    cdef object group_array
    cdef const Py_ssize_t* groups
    cdef Py_ssize_t entry_count, group_count, row_count, width, size, count

    def __init__(self, groups, Py_ssize_t group_count, Py_ssize_t row_count, Py_ssize_t width):
        self.group_array = as_contiguous(groups, np.intp)
        self.groups, self.entry_count = <Py_ssize_t*>get_data_pointer(self.group_array), len(groups)
        self.group_count, self.row_count, self.width = group_count, row_count, width
        self.size, self.count = self.entry_count + row_count * width, group_count + row_count

    def compute_sums(self, vector):
        """Return the sum of each distribution."""
        cdef const double* values
        cdef double* sums
        vector, result = read_floats(vector, self.size, &values), create_floats(self.count, &sums)
        self.sum_entries(values, sums)
        return result

    def broadcast_values(self, by_distribution):
        """Repeat each distribution's value at each of its entries."""
        cdef const double* values
        cdef double* out
        by_distribution, result = read_floats(by_distribution, self.count, &values), create_floats(self.size, &out)
        cdef Py_ssize_t i, row
        for i in range(self.entry_count):
            out[i] = values[self.groups[i]]
        for row in range(self.row_count):
            for i in range(self.width):
                out[self.entry_count + row * self.width + i] = values[self.group_count + row]
        return result

    def reestimate_vector(self, counts, prior, floors, fallback):
        """Run the M step subject to `floors`. A distribution without counts takes its values from `fallback`."""
        cdef const double* values
        cdef const double* defaults
        cdef const double* terms
        cdef double* out
        cdef double* totals = NULL
        cdef Py_ssize_t i
        counts, fallback = read_floats(counts, self.size, &values), read_floats(fallback, self.size, &defaults)
        vector = create_floats(self.size, &out)
        reserve_capacity(&totals, 2 * self.count, sizeof(double))
        cdef double* sums = totals + self.count
        try:
            self.sum_entries(values, totals)
            if prior is None:
                self.normalize_visited(values, totals, totals, defaults, out)
            else:
                prior = read_floats(prior, self.size, &terms)
                for i in range(self.size):
                    out[i] = values[i] + terms[i]
                self.normalize_visited(out, self.sum_entries(out, sums), totals, defaults, out)
            if floors is not None:
                floors = read_floats(floors, self.size, &terms)
                if apply_floors(out, terms, self.size):
                    self.normalize_visited(out, self.sum_entries(out, sums), totals, defaults, out)
        finally:
            release_array(totals)
        return vector

    cdef const double* sum_entries(self, const double* values, double* sums) noexcept:
        cdef Py_ssize_t i
        for i in range(self.group_count):
            sums[i] = 0
        for i in range(self.entry_count):
            sums[self.groups[i]] += values[i]
        for i in range(self.row_count):
            sums[self.group_count + i] = sum_pairwise(values + self.entry_count + i * self.width, self.width)
        return sums

    cdef int normalize_visited(
        self, const double* values, const double* sums, const double* totals, const double* defaults, double* out
    ) except -1:
        """Write `values` over their `sums`, or `defaults` in the distributions whose `totals` are 0."""
        cdef Py_ssize_t i, group, first
        for group in range(self.count):
            if not sums[group] < INFINITY:
                raise ValueError("the counts overflow: reduce pseudocount, emission_pseudocount or anchor")
        for i in range(self.entry_count):
            group = self.groups[i]
            out[i] = values[i] / sums[group] if totals[group] > 0 else defaults[i]
        for group in range(self.group_count, self.count):
            first = self.entry_count + (group - self.group_count) * self.width
            for i in range(first, first + self.width):
                out[i] = values[i] / sums[group] if totals[group] > 0 else defaults[i]
        return 0


cdef double sum_pairwise(const double* values, Py_ssize_t count) noexcept:
    """On a long row, this is more accurate than a running sum."""
    if count > PAIRWISE_BLOCK:
        return sum_pairwise(values, count // 2) + sum_pairwise(values + count // 2, count - count // 2)
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(count):
        total += values[i]
    return total


cdef bint apply_floors(double* values, const double* floors, Py_ssize_t count) noexcept:
    """Raise `values` to `floors`, and return whether that changed them."""
    cdef bint is_changed = False
    cdef Py_ssize_t i
    for i in range(count):
        if values[i] < floors[i]:
            values[i], is_changed = floors[i], True
    return is_changed


def find_updated_rows(statistics, bytes is_trained):
    """Return the trained rows in which some array of `statistics` is not negligible. All must be finite."""
    cdef bytearray is_visited = bytearray(len(is_trained))
    cdef const double* values
    cdef Py_ssize_t row_count = len(is_trained), row, i, width
    for statistic in statistics:
        width = statistic.size // row_count
        statistic = read_floats(statistic, row_count * width, &values)
        for row in range(row_count):
            for i in range(row * width, (row + 1) * width):
                if not abs(values[i]) < INFINITY:
                    raise ValueError("the statistics overflow: scale down the input values")
                is_visited[row] |= abs(values[i]) > MIN_STATISTIC
    return [row for row in range(row_count) if is_visited[row] and is_trained[row]]
