"""Finds the cause and the position of a failure; see failure.pxd."""

from libc.math cimport INFINITY, fabs

from kbest._engine.kernels.table cimport SCORE_ONLY, CheckpointedTable, get_column
from kbest._engine.kernels.weights cimport MAX_PLUS
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.trellis.rows cimport PositionScores, RowBuffer, get_state_score, read_position_scores
from kbest._engine.trellis.trellis cimport RECURSION_BUFFER, Trellis, get_step_weights, get_window

from kbest._engine.kernels.band import is_too_short
from kbest.errors import InvalidInputError, NoPathError


cdef inline double update_min_magnitude(double magnitude, const double* scores, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        if scores[i]:
            magnitude = min(magnitude, fabs(scores[i]))
    return magnitude


cdef double find_min_magnitude(Trellis trellis) except -1 nogil:
    """Return the minimum magnitude of a nonzero score or weight, or 1 if that is larger."""
    with gil:
        return scan_magnitudes(trellis, RowBuffer())


cdef double scan_magnitudes(Trellis trellis, RowBuffer rows) except -1:
    cdef Py_ssize_t m = trellis.graph.n_states, t, j, estimated_ns = 0
    cdef PositionScores scores
    cdef double score
    cdef double magnitude = update_min_magnitude(INFINITY, trellis.graph.weight, trellis.graph.indptr[2 * m + 1])
    for t in range(trellis.length):
        if magnitude <= 1:
            break
        read_position_scores(&scores, rows, trellis, t, trellis.length)
        for j in range(get_window(trellis, t).low, get_window(trellis, t).high):
            score = get_state_score(&scores, trellis, j)
            magnitude = update_min_magnitude(magnitude, &score, 1)
        if t and trellis.by_step.weights != NULL:
            magnitude = update_min_magnitude(
                magnitude, get_step_weights(trellis, t - 1, RECURSION_BUFFER), trellis.graph.n_edges
            )
        poll_interrupt(&estimated_ns, get_window(trellis, t).width)
    return max(magnitude, 1)


cpdef object diagnose_failure(Trellis trellis):
    """Return the exception for an input that has no path or has lost precision."""
    if is_too_short(trellis):
        return create_no_end_error(trellis.length)
    cdef CheckpointedTable table = CheckpointedTable()
    cdef Py_ssize_t position = trellis.length - 1, t, j
    cdef double total, maximum, previous_maximum = 0, max_increase = 0
    cdef const double* column
    table.bind_graph(trellis.graph, MAX_PLUS)
    with nogil:
        table.prepare_pass(trellis, SCORE_ONLY, 0)
        for t in range(trellis.length):
            if t == (t >> table.block_bits) << table.block_bits:
                table.append_block(trellis, t >> table.block_bits)
            column, maximum = get_column(table, trellis, t), -INFINITY
            for j in range(get_window(trellis, t).low, get_window(trellis, t).high):
                maximum = max(maximum, column[j])
            if maximum == -INFINITY:
                with gil:
                    return NoPathError(t)
            if fabs(maximum) - fabs(previous_maximum) > max_increase:
                position, max_increase = t, fabs(maximum) - fabs(previous_maximum)
            previous_maximum = maximum
        total = table.compute_score(trellis)
    if total == -INFINITY:
        return create_no_end_error(trellis.length)
    if max_increase < fabs(total) / (2 * trellis.length):  # the end weight is the cause
        position = trellis.length - 1
    return create_precision_error(total, trellis.score_offset, position)


cdef object create_no_end_error(Py_ssize_t length):
    error = NoPathError(length - 1)
    error.add_note(
        f"No path can end at the last of the {length:,} positions. The input may be too short for the model, "
        "such as too few frames for a transcript."
    )
    return error


cdef object create_precision_error(double total, double score_offset, Py_ssize_t position):
    if total + score_offset == -INFINITY:
        return InvalidInputError("the sum of the row maxima overflows float64: if some rows are padding, pass lengths=")
    return InvalidInputError(
        "loss of precision",
        position,
        f"or earlier: the total score is {total:.3g}, so float64 cannot resolve the other scores. "
        "If a large score masks states, no valid path exists; if it pads the input, pass lengths=",
    )
