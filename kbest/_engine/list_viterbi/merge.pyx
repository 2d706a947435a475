"""Merges sorted lists of gaps: a few long lists pairwise, and any others with a heap."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcpy, memset

from kbest._engine.list_viterbi.column cimport Cell, Column, Link, count_choices
from kbest._engine.pathset cimport get_index_width, write_state
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport release_array, reserve_capacity

cdef enum:
    MAX_PAIRWISE_INPUTS = 16
    MIN_PAIRWISE_LENGTH = 24
    GALLOP_RATIO = 20  # a search and a copy cost about as much as this many merge steps

# Gaps are non-negative, so their bit patterns order as integers, which compare faster.
ctypedef int64_t Bits


cdef struct Gaps:
    const Bits* bits
    Py_ssize_t length


cdef inline Py_ssize_t count_up_to(const double* gaps, Py_ssize_t n, double shift, double limit) noexcept nogil:
    """Count the gaps, of n > 0, that are at most `limit` after adding `shift`."""
    cdef Py_ssize_t low = 0, half
    while n > 1:
        half = n >> 1
        low += half * (gaps[low + half - 1] + shift <= limit)
        n -= half
    return low + (gaps[low] + shift <= limit)


cdef inline Gaps shift_input(const Input* input, double limit, double* shifted) noexcept nogil:
    if input.shift == 0:
        return Gaps(<const Bits*>input.gaps, input.length)
    cdef const double* gaps = input.gaps
    cdef double shift = input.shift
    cdef Py_ssize_t i, n = count_up_to(gaps, input.length, shift, limit)
    for i in range(n):
        shifted[i] = gaps[i] + shift
    shifted[n] = INFINITY
    return Gaps(<const Bits*>shifted, n)


cdef inline Py_ssize_t count_below(const Bits* gaps, Py_ssize_t n, Bits value) noexcept nogil:
    """Count the gaps, of n > 0, that are below `value`."""
    cdef Py_ssize_t low = 0, half
    while n > 1:
        half = n >> 1
        low += half * (gaps[low + half - 1] < value)
        n -= half
    return low + (gaps[low] < value)


cdef inline Py_ssize_t find_merge_split(Gaps first, Gaps second, Py_ssize_t n_merged) noexcept nogil:
    """Return how many of the first `n_merged` results come from `second`."""
    cdef Py_ssize_t low = max(0, n_merged - second.length), half
    cdef Py_ssize_t n = min(n_merged, first.length) - low + 1
    while n > 1:
        half = n >> 1
        low += half * (first.bits[low + half - 1] <= second.bits[n_merged - low - half])
        n -= half
    return n_merged - low


cdef inline Py_ssize_t merge_step(
    Gaps first, Gaps second, Py_ssize_t n_merged, Py_ssize_t n_second, Bits* merged, uint8_t* from_second
) noexcept nogil:
    cdef Bits x = first.bits[n_merged - n_second], y = second.bits[n_second]
    cdef Py_ssize_t is_second = y < x
    merged[n_merged] = min(x, y)
    from_second[n_merged] = <uint8_t>is_second
    return n_second + is_second


cdef void merge_branchless(Gaps first, Gaps second, Bits* merged, uint8_t* from_second, Py_ssize_t n) noexcept nogil:
    """Write the n smallest gaps of two lists, without data-dependent branches.

    Each step depends on the previous one, so the four quarters of the result are merged in an interleaved loop.
    """
    cdef Py_ssize_t i, quarter = n >> 2
    cdef Py_ssize_t a = 0, b = find_merge_split(first, second, quarter)
    cdef Py_ssize_t c = find_merge_split(first, second, 2 * quarter)
    cdef Py_ssize_t d = find_merge_split(first, second, 3 * quarter)
    for i in range(quarter):
        a = merge_step(first, second, i, a, merged, from_second)
        b = merge_step(first, second, i + quarter, b, merged, from_second)
        c = merge_step(first, second, i + 2 * quarter, c, merged, from_second)
        d = merge_step(first, second, i + 3 * quarter, d, merged, from_second)
    for i in range(4 * quarter, n):
        d = merge_step(first, second, i, d, merged, from_second)


cdef void merge_galloping(
    Gaps longer, Gaps shorter, bint shorter_is_second, Bits* merged, uint8_t* from_second, Py_ssize_t n
) noexcept nogil:
    """Merge lists of very different lengths: binary-search each gap of `shorter`, and copy the ranges in between."""
    cdef Py_ssize_t i = 0, index, n_merged = 0
    memset(from_second, not shorter_is_second, n)
    while i < shorter.length:
        index = i + count_below(longer.bits, longer.length, shorter.bits[i] + shorter_is_second)
        if index >= n:
            break
        memcpy(merged + n_merged, longer.bits + n_merged - i, (index - n_merged) * sizeof(Bits))
        merged[index] = shorter.bits[i]
        from_second[index] = shorter_is_second
        n_merged = index + 1
        i += 1
    memcpy(merged + n_merged, longer.bits + n_merged - i, (n - n_merged) * sizeof(Bits))


cdef inline void merge_two(Gaps first, Gaps second, Bits* merged, uint8_t* from_second, Py_ssize_t n) noexcept nogil:
    if second.length * GALLOP_RATIO < n:
        merge_galloping(first, second, True, merged, from_second, n)
    elif first.length * GALLOP_RATIO < n:
        merge_galloping(second, first, False, merged, from_second, n)
    else:
        merge_branchless(first, second, merged, from_second, n)


cdef inline void compose_choices(
    uint8_t* from_second, Py_ssize_t n, const uint8_t* first_choices, uint8_t second
) noexcept nogil:
    """Convert the `from_second` mask of a two-way merge into choices, given those of its first list."""
    cdef Py_ssize_t i, is_second
    for i in range(n):
        is_second = from_second[i]
        # Every earlier choice is below `second`.
        from_second[i] = max(first_choices[0], <uint8_t>(second & -is_second))
        first_choices += 1 - is_second


cdef inline bint is_ordered_before(Head a, Head b) noexcept nogil:
    return (a.gap < b.gap) | ((a.gap == b.gap) & (a.input < b.input))


cdef inline void sift_down(Head* heap, Py_ssize_t size, Py_ssize_t hole, Head head) noexcept nogil:
    cdef Py_ssize_t child = 2 * hole + 1
    while child < size:
        if child + 1 < size:
            child += is_ordered_before(heap[child + 1], heap[child])
        if is_ordered_before(head, heap[child]):
            break
        heap[hole] = heap[child]
        hole = child
        child = 2 * hole + 1
    heap[hole] = head


@cython.final
cdef class Merger:
    def __cinit__(self, Py_ssize_t k, Py_ssize_t max_inputs):
        self.k = k
        reserve_capacity(&self.inputs, max_inputs, sizeof(Input))
        reserve_capacity(&self.heap, max_inputs, sizeof(Head))

    def __dealloc__(self):
        release_array(self.inputs)
        release_array(self.heap)
        release_array(self.shifted)
        release_array(self.partial_choices)

    cdef int merge_inputs(
        self, Column* column, Cell* cell, double* gaps, Py_ssize_t capacity, double limit
    ) except -1 nogil:
        cdef Py_ssize_t max_links = min(self.n_inputs, capacity)
        cell.length = <int32_t>capacity
        cell.width = get_index_width(max_links)
        cell.first_link = column.n_links
        cell.first_choice = (column.n_choice_bytes + 3) & ~3
        reserve_capacity(&column.links, cell.first_link + self.n_inputs, sizeof(Link))
        reserve_capacity(&column.choices, cell.first_choice + (capacity + 1) * cell.width, 1)
        cdef Link* links = column.links + cell.first_link
        cdef uint8_t* choices = column.choices + cell.first_choice
        if self.n_inputs <= MAX_PAIRWISE_INPUTS and MIN_PAIRWISE_LENGTH <= capacity <= self.k:
            self.merge_pairwise(cell, links, choices, gaps, limit)
        else:
            self.merge_with_heap(cell, links, choices, gaps, limit)
        column.n_links += cell.n_links
        column.n_choice_bytes = cell.first_choice + <Py_ssize_t>cell.length * cell.width
        return 0

    cdef int merge_pairwise(
        self, Cell* cell, Link* links, uint8_t* choices, double* gaps, double limit
    ) except -1 nogil:
        """Merge each input in turn into the result so far: O(inputs * k), with a small constant."""
        cdef Py_ssize_t capacity = cell.length, n_inputs = self.n_inputs, i, n = 0
        reserve_capacity(&self.shifted, 3 * (capacity + 1), sizeof(double))
        reserve_capacity(&self.partial_choices, capacity + 1, 1)
        cdef double* partial = self.shifted + 2 * (capacity + 1)
        cdef Gaps next_input, accumulated = shift_input(&self.inputs[0], limit, self.shifted + capacity + 1)
        cdef double* merged
        cdef uint8_t* merged_choices
        cdef const uint8_t* accumulated_choices = NULL
        for i in range(1, n_inputs):
            next_input = shift_input(&self.inputs[i], limit, self.shifted)
            # Two buffers alternate, so that the last result is in the caller's.
            merged = gaps if (n_inputs - i) & 1 else partial
            merged_choices = choices if (n_inputs - i) & 1 else self.partial_choices
            n = min(capacity, accumulated.length + next_input.length)
            merge_two(accumulated, next_input, <Bits*>merged, merged_choices, n)
            merged[n] = INFINITY
            merged_choices[n] = 0
            if accumulated_choices != NULL:
                compose_choices(merged_choices, n, accumulated_choices, <uint8_t>i)
            accumulated, accumulated_choices = Gaps(<Bits*>merged, n), merged_choices
            if n == capacity:
                limit = merged[n - 1]
            poll_interrupt(&self.estimated_ns, 2 * n)

        cell.length = <int32_t>n
        cell.n_links = <int32_t>n_inputs
        for i in range(n_inputs):
            links[i] = self.inputs[i].link
            links[i].n_used = <int32_t>(count_choices(choices, cell.length, <uint8_t>i) if i < n_inputs - 1 else n)
            n -= links[i].n_used
        return 0

    cdef int merge_with_heap(
        self, Cell* cell, Link* links, uint8_t* choices, double* gaps, double limit
    ) except -1 nogil:
        """Pop a heap of the inputs' next gaps: O(inputs + k log inputs). Links are numbered by first use."""
        cdef Head* heap = self.heap
        cdef Py_ssize_t size = self.n_inputs, i, n = 0
        cdef int32_t n_links = 0, n_used
        cdef Input* input
        for i in range(size):
            heap[i] = Head(self.inputs[i].shift, i)
            self.inputs[i].choice = -1
        for i in range(size // 2 - 1, -1, -1):
            sift_down(heap, size, i, heap[i])

        while n < cell.length and heap[0].gap <= limit:
            input = &self.inputs[heap[0].input]
            if input.choice < 0:
                input.choice = n_links
                links[n_links] = Link(input.link.source, input.link.edge, 0)
                n_links += 1
            gaps[n] = heap[0].gap
            write_state(choices, cell.width, n, input.choice)
            n += 1
            n_used = links[input.choice].n_used + 1
            links[input.choice].n_used = n_used
            if n_used == self.k:
                break
            sift_down(heap, size, 0, Head(input.gaps[n_used] + input.shift, heap[0].input))
            poll_interrupt(&self.estimated_ns, 40)
        gaps[n] = INFINITY
        cell.length = <int32_t>n
        cell.n_links = n_links
        return 0
