"""Formats an alignment as rows of text. In NumPy, this would dominate the time of `kbest profile align -k 100`."""

from libc.stdint cimport uint32_t
from libc.string cimport memchr, memcpy, memset

cdef enum:
    MAX_POSITION_BYTES = 24  # Includes the surrounding spaces.


def format_rows(
    bytes states not None,
    bytes best_states not None,
    bytes match_characters not None,
    bytes insert_characters not None,
    bytes codes not None,
    bytes consensus not None,
    bytes marks not None,
    bint is_local,
):
    """Return (start, stop, profile_start, profile_stop), and the rows: profile, agreement, sequence, differences.

    The first five arguments have an item for each residue, int32 for the states. `marks` is (columns, codes).
    """
    cdef Py_ssize_t n = len(codes), length = len(consensus)
    if not (len(states) == len(best_states) == 4 * n and len(match_characters) == len(insert_characters) == n):
        sizes = len(states) // 4, len(best_states) // 4, len(match_characters), len(insert_characters)
        raise ValueError(f"states, best_states and both character arrays must have {n} items, not {sizes}")
    # Match column j is state j. Any other state counts as `length`.
    cdef const uint32_t* state = <const uint32_t*><const char*>states
    cdef const uint32_t* best = <const uint32_t*><const char*>best_states
    cdef Py_ssize_t residue = 0, stop = n, column = 0, column_stop = length, target_column
    if is_local:
        while residue < stop and state[residue] >= length:
            residue += 1
        while residue < stop and state[stop - 1] >= length:
            stop -= 1
        if residue == stop or state[residue] > state[stop - 1]:
            raise ValueError("states must be a local alignment, with match states in ascending order")
        column, column_stop = state[residue], state[stop - 1] + 1
    extent = residue, stop, column, column_stop

    cdef const char* matched = match_characters
    cdef const char* inserted = insert_characters
    cdef const unsigned char* code = codes
    cdef const char* consensus_row = consensus
    cdef const char* mark = marks
    cdef Py_ssize_t code_count = len(marks) // length, capacity = stop - residue + column_stop - column, size = 0
    cdef bytearray rows = bytearray(b" ") * (4 * capacity)
    cdef char* profile_row = rows
    cdef char* agreement = profile_row + capacity
    cdef char* sequence_row = agreement + capacity
    cdef char* differences = sequence_row + capacity
    while residue < stop or column < column_stop:
        target_column = min(<Py_ssize_t>state[residue], length) if residue < stop else length
        if residue == stop or column < target_column < column_stop:
            profile_row[size], sequence_row[size] = consensus_row[column], c"-"
            column += 1
        else:
            if target_column == length or column == column_stop:
                profile_row[size], sequence_row[size] = c".", inserted[residue]
            else:
                profile_row[size], sequence_row[size] = consensus_row[column], matched[residue]
                if code[residue] < code_count:
                    agreement[size] = mark[column * code_count + code[residue]]
                column += 1
            if target_column != min(<Py_ssize_t>best[residue], length):
                differences[size] = c"^"
            residue += 1
        size += 1
    return extent, (profile_row[:size], agreement[:size], sequence_row[:size], differences[:size])


def wrap_rows(
    tuple extent not None,
    tuple rows not None,
    str profile_name not None,
    str name not None,
    width,
    bint is_descending,
    const Py_ssize_t[::1] positions,
):
    """Return the rows of `format_rows` in blocks of `width`, with the 1-based positions of each block's ends.

    If `is_descending`, the residues are numbered from the extent's stop down. If `positions` is not None, the extent
    indexes it, and it has the 0-based position of each residue.
    """
    cdef Py_ssize_t start, stop, profile_start, profile_stop
    start, stop, profile_start, profile_stop = extent
    cdef const Py_ssize_t* position_map = NULL
    if positions is not None:
        if not 0 <= start < stop <= positions.shape[0]:
            raise ValueError(f"the extent {start}:{stop} is outside the {positions.shape[0]} positions")
        position_map = &positions[0]
    cdef const char* profile_row = rows[0]
    cdef const char* agreement = rows[1]
    cdef const char* sequence_row = rows[2]
    cdef const char* differences = rows[3]
    cdef Py_ssize_t total = min([len(row) for row in rows]), step = max(1, min(width, total)), low, size
    cdef int name_width = max(len(profile_name), len(name))
    cdef int digits = len(str(max(map_position(position_map, stop), profile_stop) + 1))
    cdef bytes upper_label = f"\n  {profile_name.ljust(name_width)} ".encode()
    cdef bytes lower_label = f"\n  {name.ljust(name_width)} ".encode()
    cdef Py_ssize_t max_line_bytes = max(len(upper_label), len(lower_label)) + step + 2 * MAX_POSITION_BYTES
    cdef bytearray text = bytearray(4 * max_line_bytes * (total // step + 1))
    cdef char* text_start = text
    cdef char* out = text_start
    cdef Py_ssize_t column = profile_start + 1, residue = stop if is_descending else start + 1
    cdef int direction = -1 if is_descending else 1
    for low in range(0, total, step):
        size = min(step, total - low)
        out = write_sequence_line(out, upper_label, profile_row + low, size, c".", &column, 1, NULL, digits)
        out = write_mark_line(out, name_width + digits + 4, agreement + low, size)
        out = write_sequence_line(
            out, lower_label, sequence_row + low, size, c"-", &residue, direction, position_map, digits
        )
        if memchr(differences + low, c"^", size):
            out = write_mark_line(out, name_width + digits + 4, differences + low, size)
        out[0] = c"\n"
        out += 1
    return text_start[:out - text_start].decode()


cdef char* write_sequence_line(
    char* out,
    bytes label,
    const char* characters,
    Py_ssize_t size,
    char gap,
    Py_ssize_t* first,
    int step,
    const Py_ssize_t* position_map,
    int digits,
) except NULL:
    cdef Py_ssize_t index, count = 0
    for index in range(size):
        count += characters[index] != gap
    memcpy(out, <const char*>label, len(label))
    out = write_position(out + len(label), map_position(position_map, first[0]) if count else 0, digits)
    first[0] += step * count
    out[0] = out[size + 1] = c" "
    memcpy(out + 1, characters, size)
    return write_position(out + size + 2, map_position(position_map, first[0] - step) if count else 0, 1)


cdef inline Py_ssize_t map_position(const Py_ssize_t* position_map, Py_ssize_t number) noexcept:
    """Return the 1-based position of the residue with this 1-based `number`."""
    return position_map[number - 1] + 1 if position_map else number


cdef char* write_position(char* out, Py_ssize_t position, int width) noexcept:
    """Write `position` right-aligned in at least `width` characters, or `-` for 0. `sprintf` is much slower."""
    cdef Py_ssize_t quotient = position // 10
    cdef int index, digits = 1
    while quotient:
        quotient, digits = quotient // 10, digits + 1
    width = max(width, digits)
    memset(out, c" ", width)
    out[width - 1] = c"-"
    for index in range(digits if position else 0):
        out[width - 1 - index] = c"0" + position % 10
        position //= 10
    return out + width


cdef char* write_mark_line(char* out, Py_ssize_t margin, const char* marks, Py_ssize_t size) noexcept:
    out[0] = c"\n"
    memset(out + 1, c" ", margin)
    memcpy(out + 1 + margin, marks, size)
    out += 1 + margin + size
    while (out - 1)[0] == c" ":
        out -= 1
    return out
