"""Fills in a text template for each row of a table of segments.

Compiled because in Python this was most of the time of `kbest decode -k 100` on a proteome, and held the GIL.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

# A compiled template is ASCII, in which the byte FIELD_CODE + i denotes field i. Path statistics follow FIELDS.
FIELDS = ("id", "label", "rank", "start", "first", "stop", "value")

cdef enum:
    ID, LABEL, RANK, START, FIRST, STOP, VALUE, STATISTICS

cdef enum:
    FIELD_CODE = 128
    MAX_FIELDS = 16
    MAX_DIGITS = 20


cdef struct Field:
    const char* text
    size_t size
    char digits[MAX_DIGITS]  # The buffer that `text` points into, for an integer.


cdef struct Output:
    char* text
    size_t size
    size_t capacity
    Field fields[MAX_FIELDS]


cdef class TemplatePrinter:
    """The templates of one output format: ASCII format strings over `FIELDS` and the names of the `statistics`.

    `labels` has the text of each label. `rank` and `first` are 1-based.
    """

    cdef list labels
    cdef Py_ssize_t statistic_count
    cdef bytes before_path, segment, between_segments, after_path, between_paths

    def __init__(
        self, labels, statistics, *,
        before_path="", segment="", between_segments="", after_path="", between_paths=""
    ):
        texts = [before_path, segment, between_segments, after_path, between_paths]
        if not "".join(texts).isascii() or STATISTICS + len(statistics) > MAX_FIELDS:
            raise ValueError(f"templates must be ASCII, with at most {MAX_FIELDS} fields")
        codes = {name: chr(FIELD_CODE + index) for index, name in enumerate([*FIELDS, *statistics])}
        self.before_path, self.segment, self.between_segments, self.after_path, self.between_paths = [
            text.format(**codes).encode("latin-1") for text in texts
        ]
        self.labels, self.statistic_count = list(labels), len(statistics)

    @cython.boundscheck(True)
    def render_paths(self, record_id, ranks, list statistics not None, rows, list values):
        """Write the paths of `ranks`, a range, from int64 `rows` of (rank, label, start, stop) in order.

        `statistics` has a per-path list for each statistic, and `values` an item per row. `str` formats both.
        If `record_id` is a list, then each "rank" is instead an index into it, and denotes that record's best path.
        """
        cdef const int64_t[:, ::1] table = rows
        cdef Py_ssize_t first_rank = ranks.start, stop_rank = ranks.stop, rank, index, first_row, row = 0
        cdef Output out
        if len(statistics) != self.statistic_count or table.shape[1] != 4:
            raise ValueError(f"expected {self.statistic_count} statistics and rows of shape (r, 4)")
        out.text, out.size, out.capacity = NULL, 0, 0
        for index in range(MAX_FIELDS):
            out.fields[index].size = 0
        cdef bint has_many_records = isinstance(record_id, list)
        try:
            for rank in range(first_rank, stop_rank):
                set_text(&out.fields[<int>ID], record_id[rank] if has_many_records else record_id)
                set_integer(&out.fields[<int>RANK], 1 if has_many_records else rank + 1)
                texts = [str(column[rank - first_rank]).encode() for column in statistics]
                for index in range(self.statistic_count):
                    set_text(&out.fields[STATISTICS + index], texts[index])
                if rank:
                    expand_template(&out, self.between_paths)
                expand_template(&out, self.before_path)
                first_row = row
                while row < table.shape[0] and table[row, 0] == rank:
                    set_text(&out.fields[<int>LABEL], self.labels[table[row, 1]])
                    if values is not None:
                        value = str(values[row]).encode()
                        set_text(&out.fields[<int>VALUE], value)
                    set_integer(&out.fields[<int>START], table[row, 2])
                    set_integer(&out.fields[<int>FIRST], table[row, 2] + 1)
                    set_integer(&out.fields[<int>STOP], table[row, 3])
                    if row > first_row:
                        expand_template(&out, self.between_segments)
                    expand_template(&out, self.segment)
                    row += 1
                expand_template(&out, self.after_path)
            return PyBytes_FromStringAndSize(out.text, out.size)
        finally:
            PyMem_Free(out.text)


cdef inline int expand_template(Output* out, bytes template) except -1:
    cdef const unsigned char* code = template
    cdef const Field* field
    while code[0]:
        if code[0] < FIELD_CODE:
            append_bytes(out, <const char*>code, 1)
        elif out.fields[code[0] - FIELD_CODE].size:
            field = &out.fields[code[0] - FIELD_CODE]
            append_bytes(out, field.text, field.size)
        code += 1
    return 0


cdef inline int append_bytes(Output* out, const char* text, size_t size) except -1:
    cdef char* resized
    if out.size + size > out.capacity:
        resized = <char*>PyMem_Realloc(out.text, 2 * (out.size + size) + 256)
        if resized == NULL:
            raise MemoryError()
        out.text, out.capacity = resized, 2 * (out.size + size) + 256
    memcpy(out.text + out.size, text, size)
    out.size += size
    return 0


cdef inline int set_text(Field* field, bytes text) except -1:
    """The caller keeps `text` alive."""
    field.text, field.size = text, len(text)
    return 0


cdef inline void set_integer(Field* field, uint64_t value) noexcept:
    cdef char* cursor = field.digits + MAX_DIGITS
    while True:
        cursor -= 1
        cursor[0] = <char>(c"0" + value % 10)
        value //= 10
        if value == 0:
            break
    field.text, field.size = cursor, field.digits + MAX_DIGITS - cursor
