cimport cython
from libc.stdint cimport int32_t

from kbest._engine.forward_backward.sum_worker cimport ChunkRecords, SumWorker
from kbest._engine.trellis.trellis cimport Trellis

cdef enum:
    MIN_CHUNKED_LENGTH = 1 << 16


@cython.final
cdef class ChunkedSums:
    cdef double log_z                      # without the trellis's score offset
    cdef list summaries                    # the results of `summarize`, by position
    cdef object edge_counts                # (m, m) [source, target], if there is a `summarize`
    cdef object end_counts                 # (2, m) the posteriors of the first and the last position, likewise

    cdef ChunkRecords records
    cdef object output, summarize
    cdef bint has_backward, counts_edges
    cdef Py_ssize_t group_size             # a group of this many chunks has one summary, and is recomputed as a whole
    cdef object products                   # (groups, m, m)
    cdef list idle_workers

    cdef bint run_passes(self) except -1
    cdef SumWorker acquire_worker(self)


# Run the forward pass in chunks. Return None if that is impossible or unreliable, so that a sequential pass must run.
# With `output`, (n, m), also write the posteriors to it. With `summarize`, call `summarize(start, posteriors)` on
# intervals that cover the input: on any thread, and again for an interval whose posteriors were inexact.
cdef ChunkedSums compute_chunked_sums(Trellis trellis, output, summarize, bint counts_edges)
# Set out[t, indices[j]] to `weight` times the sum of those posteriors[t, j]. NULL `indices` are the identity.
cdef int sum_columns(posteriors, const int32_t* indices, double weight, out) except -1
