"""The storage of method="matrix"."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memset

from kbest._engine.list_viterbi.back_pointers cimport BackPointers, Fork, Node
from kbest._engine.list_viterbi.column cimport Cell, Column, Link
from kbest._engine.pathset cimport PathSet, get_index_width, read_state, write_state
from kbest._engine.support.memory cimport release_array, reserve_capacity
from kbest._engine.trellis.graph cimport get_cell_key
from kbest._engine.trellis.trellis cimport EdgeList, Trellis, get_incoming_edges, get_row_edges

cdef enum:
    MAX_PAGE_BYTES = 1 << 27  # large enough for the allocator to ask what memory is free


cdef inline void write_pointers(
    const Column* column, const Cell* cell, uint8_t* pointers, int width
) noexcept nogil:
    cdef const Link* links = column.links + cell.first_link
    cdef const uint8_t* choices = column.choices + cell.first_choice
    cdef Py_ssize_t rank, choice, length = cell.length
    cdef uint8_t first = <uint8_t>links[0].edge, second
    if width == 1 and cell.n_links == 1:
        memset(pointers, first, length)
    elif width == 1 and cell.n_links == 2:
        second = <uint8_t>links[1].edge
        for rank in range(length):
            pointers[rank] = second if choices[rank] else first
    elif width == 1:
        for rank in range(length):
            pointers[rank] = <uint8_t>links[choices[rank]].edge
    else:
        for rank in range(length):
            choice = read_state(choices, cell.width, rank) if cell.n_links > 1 else 0
            write_state(pointers, width, rank, links[choice].edge)


cdef inline Py_ssize_t get_position(PointerMatrix matrix, Node node) noexcept nogil:
    return (node >> matrix.state_bits) - 1


cdef inline Py_ssize_t get_state(PointerMatrix matrix, Node node) noexcept nogil:
    return node & ((<Node>1 << matrix.state_bits) - 1)


cdef inline Node encode_node(PointerMatrix matrix, Py_ssize_t position, Py_ssize_t state) noexcept nogil:
    return <Node>(position + 1) << matrix.state_bits | state


@cython.final
cdef class PointerMatrix(BackPointers):
    def __cinit__(self, Trellis trellis not None):
        self.trellis = trellis
        self.graph = trellis.graph
        cdef Py_ssize_t state, in_degree, m = self.graph.n_states
        self.state_bits = int(m).bit_length()
        reserve_capacity(&self.slot, m + 1, sizeof(int32_t))
        for state in range(m):
            in_degree = max(get_row_edges(self.graph, state, 0).count, get_row_edges(self.graph, m + state, -1).count)
            self.max_choices = max(self.max_choices, in_degree)
            self.slot[state] = <int32_t>self.n_slots if in_degree > 1 else -1
            self.n_slots += in_degree > 1
        self.slot[m] = -1
        self.width = get_index_width(self.max_choices)

    def __dealloc__(self):
        cdef Py_ssize_t page
        for page in range(self.n_pages):
            release_array(self.pages[page])
        release_array(self.pages)
        release_array(self.columns)
        release_array(self.slot)

    cdef double estimate_bytes(self, Py_ssize_t k) noexcept:
        return (self.trellis.length + 1.0) * (<double>self.n_slots * k * self.width + sizeof(StoredColumn))

    cdef int add_page(self, Py_ssize_t min_size) except -1 nogil:
        cdef Py_ssize_t size = max(min_size, min(self.n_used, <Py_ssize_t>MAX_PAGE_BYTES))
        cdef uint8_t* page = NULL
        reserve_capacity(&self.pages, self.n_pages + 1, sizeof(uint8_t*))
        reserve_capacity(&page, size, 1)
        self.pages[self.n_pages] = page
        self.n_pages += 1
        self.unused = page
        self.n_unused = size
        return 0

    cdef int add_column(self, const Column* column) except -1 nogil:
        cdef Py_ssize_t i, slot_bytes = 0
        for i in range(column.n_cells):
            slot_bytes = max(slot_bytes, <Py_ssize_t>column.cells[i].length * self.width)
        cdef Py_ssize_t size = slot_bytes * self.n_slots
        if size > self.n_unused or self.unused == NULL:
            self.add_page(max(size, 1))
        reserve_capacity(&self.columns, self.trellis.length + 1, sizeof(StoredColumn))
        self.columns[column.position + 1] = StoredColumn(self.unused, slot_bytes)
        cdef Py_ssize_t slot
        for i in range(column.n_cells):
            slot = self.slot[column.cells[i].state]
            if slot >= 0:
                write_pointers(column, &column.cells[i], self.unused + slot * slot_bytes, self.width)
        self.unused += size
        self.n_unused -= size
        self.n_used += size
        return 0

    cdef Node get_leaf(self, Py_ssize_t state) noexcept nogil:
        return encode_node(self, self.trellis.length - 1, state)

    cdef Node get_best_parent(self, Node node) noexcept nogil:
        if get_state(self, node) == self.graph.n_states:
            return -1
        cdef Fork fork = self.load_fork(node)
        return self.get_parent(node, read_state(fork.choices, fork.width, 0) if fork.choices != NULL else 0)

    cdef Fork load_fork(self, Node node) noexcept nogil:
        cdef Py_ssize_t slot = self.slot[get_state(self, node)]
        if slot < 0:
            return Fork(NULL, self.width)
        cdef StoredColumn column = self.columns[get_position(self, node) + 1]
        return Fork(&column.pointers[slot * column.slot_bytes], self.width)

    cdef Node get_parent(self, Node node, Py_ssize_t choice) noexcept nogil:
        cdef EdgeList edges = get_incoming_edges(self.trellis, get_position(self, node), get_state(self, node))
        return encode_node(self, edges.column, edges.source[choice])

    cdef int64_t get_last_key(self, Node node) noexcept nogil:
        cdef Py_ssize_t state = get_state(self, node)
        return 0 if state == self.graph.n_states else get_cell_key(self.graph, get_position(self, node), state)

    cdef int copy_cells(self, Node node, PathSet paths, int64_t base) except -1 nogil:
        cdef Py_ssize_t state = get_state(self, node)
        if state == self.graph.n_states:
            return 0
        if self.graph.rank[state]:
            return paths.add_visit(self.get_last_key(node))
        write_state(paths.pool, paths.width, base + get_position(self, node), state)
        return 0

    cdef int64_t find_run(self, Node node, PathSet paths) noexcept nogil:
        """Recognise only the best path: a run index per cell could need more memory than its pointers."""
        cdef Py_ssize_t position = get_position(self, node)
        if paths.n_runs == 0 or position < 0:
            return -1
        return 0 if read_state(paths.pool, paths.width, position) == get_state(self, node) else -1
