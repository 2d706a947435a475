# One column of the list Viterbi decoder, as the merge passes it to the back-pointer storage.
#
# A cell holds the best paths that end there, in rank order. Each extends a path of a source cell, and those
# of one source keep their order. So a path's back pointer is only a `choice`: which link it came through.
# Its rank in the source is the number of equal choices before it.

from libc.stdint cimport int32_t, uint8_t


cdef enum:
    COUNT_BLOCK_SIZE = 240  # a multiple of the vector width, below 256


cdef struct Link:   # a transition that a cell's paths may use
    int32_t source  # a state of the column before; of this column, into a silent cell
    int32_t edge    # its index among the cell's incoming edges
    int32_t n_used  # the number of paths through it, which are the source's best; may be 0


cdef struct Cell:
    int32_t state
    int32_t length           # the number of paths
    int32_t n_links          # with one link, there are no choices
    int32_t width            # bytes per choice: 1, unless there may be over 256 links
    Py_ssize_t first_link    # into Column.links
    Py_ssize_t first_choice  # bytes into Column.choices


cdef struct Column:
    Py_ssize_t position  # -1 before the first symbol
    Cell* cells          # those with a path: the emitting ones, then the silent in order
    Link* links
    uint8_t* choices
    Py_ssize_t n_cells, n_emitting, n_links, n_choice_bytes


cdef inline Py_ssize_t count_choices(const uint8_t* choices, Py_ssize_t n, uint8_t link) noexcept nogil:
    cdef Py_ssize_t total = 0, size, i
    cdef uint8_t n_matches  # a byte, so that the sum vectorises at full width
    while n > 0:
        size = min(n, COUNT_BLOCK_SIZE)
        n_matches = 0
        for i in range(size):
            n_matches += choices[i] == link
        total += n_matches
        choices += size
        n -= size
    return total
