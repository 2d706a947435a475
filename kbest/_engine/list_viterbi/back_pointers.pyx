"""The traceback of k paths from the choices, in O(k n) at worst, without computing ranks.

Paths with the same suffix after a node occupy its best ranks, in order. So they are traced as a group, whose r-th
member takes the node's r-th choice. The group's representative always has rank 0.
"""

from libc.stdint cimport int32_t, int64_t

from kbest._engine.list_viterbi.column cimport Cell, Column, Link
from kbest._engine.pathset cimport PathRun, PathSet, read_state
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport release_array, reserve_capacity


cdef class BackPointers:
    def __dealloc__(self):
        release_array(self.branches)
        release_array(self.last_path_by_choice)

    cdef int trace_paths(
        self, const Column* column, const Cell* end, const double* scores, Py_ssize_t count, PathSet paths
    ) except -1 nogil:
        cdef Py_ssize_t choice, n_choices = max(self.max_choices, end.n_links)
        cdef int32_t path, last
        reserve_capacity(&self.branches, count, sizeof(Branch))
        reserve_capacity(&self.last_path_by_choice, n_choices, sizeof(int32_t))
        for choice in range(n_choices):
            self.last_path_by_choice[choice] = -1

        cdef Branch* branches = self.branches
        cdef const Link* links = column.links + end.first_link
        cdef int64_t end_key = (paths.length + 1) * paths.keys_per_position
        for path in range(count):
            choice = read_state(column.choices + end.first_choice, end.width, path) if end.n_links > 1 else 0
            branches[path] = Branch(self.get_leaf(links[choice].source), end_key, -1, -1)
            last = self.last_path_by_choice[choice]
            if last >= 0:
                branches[last].next_in_group = path
            self.last_path_by_choice[choice] = path
        for choice in range(end.n_links):
            self.last_path_by_choice[choice] = -1

        cdef Node node
        cdef Fork fork
        for path in range(count):
            node = branches[path].node
            self.add_best_path_run(node, paths)
            paths.add_entry(scores[path], branches[path].parent, branches[path].cut, paths.n_runs - 1)
            while branches[path].next_in_group >= 0:
                fork = self.load_fork(node)
                if fork.choices != NULL:
                    self.split_group(path, node, fork)
                node = self.get_best_parent(node)
                poll_interrupt(&self.estimated_ns, 20)
        return 0

    cdef int add_best_path_run(self, Node node, PathSet paths) except -1 nogil:
        """Add one run: the nodes on the best path to `node` that no earlier run holds."""
        cdef PathRun run = PathRun(0, -1, 0, paths.n_visits, 0)
        cdef Node join_node = node
        while join_node >= 0:
            run.earlier = self.find_run(join_node, paths)
            if run.earlier >= 0:
                run.low = self.get_last_key(join_node) + 1
                break
            join_node = self.get_best_parent(join_node)
            poll_interrupt(&self.estimated_ns, 20)

        cdef int64_t start = (run.low - 1) // paths.keys_per_position if run.low else 0
        cdef int64_t stop = self.get_last_key(node) // paths.keys_per_position
        run.base = paths.n_pooled - start
        if not self.defers_copy:
            reserve_capacity(&paths.pool, paths.n_pooled + stop - start, paths.width)
        paths.n_pooled += stop - start
        while node != join_node:
            self.copy_cells(node, paths, run.base)
            node = self.get_best_parent(node)
            poll_interrupt(&self.estimated_ns, 20)
        run.visits_end = paths.n_visits
        return paths.add_run(run)

    cdef void split_group(self, int32_t representative, Node node, Fork fork) noexcept nogil:
        """Partition a group by its members' choices. The first path with each choice represents the new group."""
        cdef Branch* branches = self.branches
        cdef int32_t* last_path_by_choice = self.last_path_by_choice
        cdef int32_t path = representative, next_in_group, last
        cdef Py_ssize_t choice, rank, size = 0
        cdef Node parent
        while path >= 0:
            choice = read_state(fork.choices, fork.width, size)
            next_in_group = branches[path].next_in_group
            branches[path].next_in_group = -1
            last = last_path_by_choice[choice]
            if last >= 0:
                branches[last].next_in_group = path
            elif path != representative:
                parent = self.get_parent(node, choice)
                branches[path].node = parent
                branches[path].parent = representative
                branches[path].cut = max(self.get_last_key(parent), self.get_last_key(self.get_best_parent(node))) + 1
            last_path_by_choice[choice] = path
            path = next_in_group
            size += 1
        for rank in range(size):
            last_path_by_choice[read_state(fork.choices, fork.width, rank)] = -1
        self.estimated_ns += 4 * size

    # Abstract methods, which Cython cannot declare.

    cdef int add_column(self, const Column* column) except -1 nogil:
        return 0

    cdef Node get_leaf(self, Py_ssize_t state) noexcept nogil:
        return -1

    cdef Node get_best_parent(self, Node node) noexcept nogil:
        return -1

    cdef Fork load_fork(self, Node node) noexcept nogil:
        return Fork(NULL, 1)

    cdef Node get_parent(self, Node node, Py_ssize_t choice) noexcept nogil:
        return -1

    cdef int64_t get_last_key(self, Node node) noexcept nogil:
        return 0

    cdef int copy_cells(self, Node node, PathSet paths, int64_t base) except -1 nogil:
        return 0

    cdef int64_t find_run(self, Node node, PathSet paths) noexcept nogil:
        return -1
