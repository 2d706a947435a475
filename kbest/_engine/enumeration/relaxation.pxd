# The edge relaxations of one backward step of a DistinctSearch.

from libc.math cimport INFINITY, fabs
from libc.stdint cimport INT32_MAX, int32_t, int64_t

from kbest._engine.enumeration.suffixes cimport SuffixCell, SuffixQueue, SuffixState
from kbest._engine.trellis.trellis cimport EdgeList


cdef struct Step:  # copies of the search's fields, which as a local variable can stay in registers
    SuffixState* reached
    int32_t* state_index
    Py_ssize_t n_reached, best_index, m
    const int32_t* labels
    int32_t label  # the suffix's first label, or -1 if that is the blank
    double limit, min_pruned_cost


cdef inline void relax_edges(
    Step* step, const SuffixState* item, EdgeList edges, const double* column, int64_t key, bint row, bint is_best
) noexcept nogil:
    """Relax each predecessor of `item` through `edges`, whose sources have the scores `column`."""
    if edges.count == 1:
        relax_state(step, item, item.cost, 0, edges.source[0], row, is_best)
        return
    cdef double best = -INFINITY, score, cost
    cdef bint is_tree_edge, has_tree_edge = False
    cdef Py_ssize_t e
    if edges.count == 2:  # the same without a branch on the scores
        score, cost = column[edges.source[0]] + edges.weight[0], column[edges.source[1]] + edges.weight[1]
        e = cost > score
        relax_state(step, item, item.cost, 0, edges.source[e], row, is_best)
        if (cost := item.cost + fabs(cost - score)) < step.limit:
            relax_state(step, item, cost, key, edges.source[1 - e], row, False)
        else:
            step.min_pruned_cost = min(step.min_pruned_cost, cost)
        return
    for e in range(edges.count):
        best = max(best, column[edges.source[e]] + edges.weight[e])
    for e in range(edges.count):
        score = column[edges.source[e]] + edges.weight[e]
        cost = item.cost + (best - score)
        if cost < step.limit:
            is_tree_edge = (score >= best) & (not has_tree_edge)
            has_tree_edge |= is_tree_edge
            relax_state(step, item, cost, key * (not is_tree_edge), edges.source[e], row, is_best & is_tree_edge)
        else:
            step.min_pruned_cost = min(step.min_pruned_cost, cost)


cdef inline void relax_pending_cell(SuffixQueue queue, Step* step) noexcept nogil:
    queue.pending.count -= 1
    cdef SuffixCell* cell = queue.pending.cells + queue.pending.count
    cdef SuffixState successor = SuffixState(0, cell.node, 0, INT32_MAX, 0)  # it loses every tie
    if cell.cost < step.limit:
        relax_state(step, &successor, cell.cost, 0, cell.state, False, queue.pending.count == queue.best_pending)


cdef inline void relax_state(
    Step* step, const SuffixState* successor, double cost, int64_t key, int32_t state, bint row, bint is_best
) noexcept nogil:
    """Retain the edge from `state` to `successor` if it is the cheapest. `row` is 1 if a segment starts after it."""
    cdef int32_t* slot = step.state_index + state
    cdef int32_t priority = -1 if is_best else successor.state
    if row and (step.labels[state] < 0 or step.labels[state] == step.label):  # other labels end the segment anyway
        slot += step.m
    cdef Py_ssize_t index = slot[0]
    if index < 0:
        index = slot[0] = step.n_reached
        step.n_reached += 1
    elif cost > step.reached[index].cost or (
        cost == step.reached[index].cost and priority >= step.reached[index].successor
    ):
        return
    cdef SuffixState* item = step.reached + index
    item.cost, item.node, item.key, item.state, item.successor = cost, successor.node, key, state, priority
    if is_best:
        step.best_index = index
