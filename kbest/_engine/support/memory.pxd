# The engine's allocator. A dynamic array is a typed pointer, NULL at first and 64-byte aligned once allocated, whose
# capacity is stored in a header. Its owner is a cdef class, which releases it in __dealloc__.

cdef struct ArrayHeader:                   # immediately precedes the array
    Py_ssize_t offset                      # bytes from malloc's pointer to the array; 0 for an inline buffer
    Py_ssize_t capacity                    # bytes


cdef int reallocate_array(void* slot, Py_ssize_t count, Py_ssize_t size) except -1 nogil
cdef void release_array(void* array) noexcept nogil

# Return the data pointer of a C-contiguous array. The caller must keep a reference to `array`.
cdef void* get_data_pointer(object array) except? NULL


cdef inline void* init_inline_buffer(ArrayHeader* header, Py_ssize_t size) noexcept nogil:
    """Return a dynamic array whose initial storage is the `size` bytes after `header`. It is not aligned."""
    header[0] = ArrayHeader(0, size)
    return header + 1


cdef inline int reserve_capacity(void* slot, Py_ssize_t count, Py_ssize_t size) except -1 nogil:
    """Ensure capacity for `count` items of `size` bytes in the array at `slot` (pass &pointer). Contents are preserved.

    The first allocation is exact and later ones grow geometrically, so call this before each append.
    """
    cdef ArrayHeader* array = (<ArrayHeader**>slot)[0]
    if array == NULL or <double>count * size > (array - 1).capacity:
        reallocate_array(slot, count, size)
    return 0
