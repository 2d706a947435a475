"""Splits the bytes of a FASTA file into records, in one pass."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.string cimport memchr, memcpy

cdef enum LineType:
    UNKNOWN  # at most indentation has been read
    HEADER
    COMMENT
    SEQUENCE

cdef object create_tuple = tuple.__new__  # It bypasses the Python code of a named tuple's constructor.


@cython.final
cdef class FastaParser:
    """A push parser. Blocks may end anywhere, and line ends must be LF.

    Records have the named tuple type `record_type`. If a sequence has several lines, `strip_labels` may be a function
    of its ID, its text and the length of its first line, and returns the sequence. `title` is the latest block's text
    before the first header, without white space.
    """

    cdef readonly bytes title
    cdef readonly Py_ssize_t header_count
    cdef object record_type, strip_labels
    cdef bint keep_stop
    cdef LineType line_types[256]  # by first character
    cdef LineType line_type
    cdef str record_id
    cdef Py_ssize_t first_line_length  # 0 until that line is complete
    # The current header or sequence is `carried`, from earlier blocks, followed by `size` bytes of `buffer`.
    cdef bytearray carried
    cdef unsigned char* buffer
    cdef Py_ssize_t size

    def __init__(self, record_type, bint keep_stop, bytes comment_characters not None, strip_labels):
        self.record_type, self.keep_stop, self.strip_labels = record_type, keep_stop, strip_labels
        self.title, self.carried = b"", bytearray()
        self.line_types = [SEQUENCE] * 256
        # Concatenation can put a byte-order mark on any line.
        for line_type, characters in (UNKNOWN, b" \t\n\xef\xbb\xbf"), (HEADER, b">"), (COMMENT, comment_characters):
            for character in characters:
                self.line_types[character] = line_type

    def feed(self, bytes block not None):
        """Return the records that `block` completes."""
        cdef const unsigned char* position = block
        cdef const unsigned char* stop = position + len(block)
        cdef const unsigned char* line_end
        cdef bytearray storage = bytearray(len(block))
        cdef list records = []
        self.buffer, self.title = storage, b""
        while position < stop:
            if self.line_type == UNKNOWN:
                self.line_type = self.line_types[position[0]]
                if self.line_type == HEADER:
                    if self.header_count:
                        records.append(self.take_record())
                    else:
                        self.title = self.take_text()
                    self.header_count += 1
                position += self.line_type != SEQUENCE
                continue
            line_end = <const unsigned char*>memchr(position, c"\n", stop - position)
            self.append_text(position, (stop if line_end == NULL else line_end) - position)
            if line_end == NULL:
                break
            self.finish_line()
            position = line_end + 1
        if self.header_count:
            self.carried += self.buffer[:self.size]
            self.size = 0
        else:
            self.title = self.take_text()
        return records

    def close(self):
        """Return the last record. There must have been a header."""
        self.finish_line()
        return self.take_record()

    cdef void append_text(self, const unsigned char* text, Py_ssize_t length) noexcept:
        if self.line_type == HEADER:
            memcpy(self.buffer + self.size, text, length)
            self.size += length
        elif self.line_type == SEQUENCE:
            self.size += copy_without_white_space(self.buffer + self.size, text, length)

    cdef int finish_line(self) except -1:
        if self.line_type == HEADER:
            words = self.take_text().decode("utf-8", "surrogateescape").split(None, 1)
            self.record_id = words[0] if words else f"unnamed_{self.header_count}"
            self.first_line_length = 0
        elif not self.first_line_length:
            self.first_line_length = len(self.carried) + self.size
        self.line_type = UNKNOWN
        return 0

    cdef object take_record(self):
        cdef bytes sequence = self.take_text()
        if self.strip_labels is not None and self.first_line_length < len(sequence):
            sequence = self.strip_labels(self.record_id, sequence, self.first_line_length)
        if not self.keep_stop and (sequence.endswith(b"*") or ends_with_dot_stop(sequence)):
            sequence = sequence[:len(sequence) - 1]
        return create_tuple(self.record_type, (self.record_id, sequence))

    cdef bytes take_text(self):
        text = PyBytes_FromStringAndSize(<const char*>self.buffer, self.size)
        self.size = 0
        if not self.carried:
            return text
        self.carried += text
        return self.carried.take_bytes()  # It does not copy: the text may be a chromosome.


cpdef bint ends_with_dot_stop(bytes sequence):
    """gffread writes a stop codon as a dot. With another dot, the sequence is an aligned row, and both are gaps."""
    return sequence.endswith(b".") and sequence.count(b".") == 1


cdef Py_ssize_t copy_without_white_space(unsigned char* target, const unsigned char* text, Py_ssize_t length) noexcept:
    """Return the number of bytes copied."""
    cdef unsigned char minimum = 255
    cdef Py_ssize_t index, size = 0
    for index in range(length):  # This loop is vectorized.
        minimum = min(minimum, text[index])
    if minimum > c" ":
        memcpy(target, text, length)
        return length
    for index in range(length):
        target[size] = text[index]
        size += text[index] not in b" \t\v\f"
    return size
