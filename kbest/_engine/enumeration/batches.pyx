"""The lazy decoder over a chunk of a batch, without the GIL. With k = 1, short inputs run in SIMD lanes."""

from cpython.ref cimport PyObject
from libc.math cimport INFINITY
from libc.stdint cimport INT64_MAX, int64_t, uint8_t
from libc.string cimport memcpy

from kbest._engine.enumeration.lazy cimport PathEnumerator, search_paths
from kbest._engine.kernels.failure cimport diagnose_failure, has_precision_loss
from kbest._engine.kernels.lanes.batcher cimport BEST_PATHS, LaneBatcher, create_batcher
from kbest._engine.kernels.plan cimport MAX_LANES
from kbest._engine.kernels.weights cimport MAX_PLUS
from kbest._engine.pathset cimport PathRun, PathSet, create_path_set
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.input_chunk cimport InputChunk
from kbest._engine.trellis.trellis cimport Trellis

import numpy as np

from kbest._engine.kernels.band import has_bandable_input, prune_for_viterbi


cdef struct ResultSlot:  # one per input
    PyObject* paths      # its PathSet, if it has one
    void* states         # the output buffer for its best path
    double score


cdef class ChunkDecoder:
    cdef InputChunk inputs
    cdef PathEnumerator enumerator
    cdef ResultSlot* slots

    def __cinit__(self, InputChunk inputs):
        self.inputs, self.enumerator = inputs, PathEnumerator()
        self.enumerator.traceback.table.bind_graph(inputs.representative.graph, MAX_PLUS)
        reserve_capacity(&self.slots, inputs.count, sizeof(ResultSlot))

    def __dealloc__(self):
        release_array(self.slots)

    cdef LaneBatcher create_lane_batcher(self):
        return create_batcher(
            self.inputs, self.inputs.representative.graph, self.enumerator.traceback.table.driver.packed, BEST_PATHS
        )


cdef int decode_lane_batches(ChunkDecoder chunk, LaneBatcher batcher) except -1 nogil:
    """Decode the inputs that fit SIMD lanes, and mark those that have a path as done."""
    cdef uint8_t* states[MAX_LANES]
    cdef Py_ssize_t lane, index
    while batcher.load_next_batch():
        for lane in range(batcher.n_occupied):
            states[lane] = <uint8_t*>chunk.slots[batcher.lane_inputs[lane]].states
        chunk.enumerator.traceback.table.driver.kernels.decode_lanes(batcher.packed, &batcher.batch, states)
        for lane in range(batcher.n_occupied):
            index = batcher.lane_inputs[lane]
            chunk.slots[index].score = batcher.batch.scores[lane]
            chunk.inputs.items[index].done = batcher.batch.scores[lane] > -INFINITY
    return 0


def decode_chunk(InputChunk inputs, Py_ssize_t k, double within):
    """Return the k best paths of each input, or None for an input with an error."""
    if inputs.representative is None:
        return [None] * inputs.count
    cdef ChunkDecoder chunk = ChunkDecoder(inputs)
    cdef list results = []
    cdef PathSet paths
    cdef ResultSlot slot
    cdef Py_ssize_t index
    for index in range(inputs.count):
        paths = None
        if inputs.items[index].trellis != NULL:
            paths = create_path_set((<Trellis>inputs.items[index].trellis).graph, inputs.items[index].length)
            if k == 1:
                reserve_capacity(&paths.pool, paths.length, paths.width)
            chunk.slots[index] = ResultSlot(<PyObject*>paths, paths.pool, -INFINITY)
        results.append(paths)
    cdef LaneBatcher batcher = chunk.create_lane_batcher() if k == 1 else LaneBatcher()
    with nogil:
        decode_lane_batches(chunk, batcher)
        for index in range(inputs.count):
            if inputs.items[index].trellis == NULL:
                continue
            slot = chunk.slots[index]
            if inputs.items[index].done:
                (<PathSet>slot.paths).n_pooled = inputs.items[index].length
                (<PathSet>slot.paths).add_run(PathRun(0, -1, 0, 0, 0))
                (<PathSet>slot.paths).add_entry(slot.score, -1, INT64_MAX, 0)
            else:
                search_paths(chunk.enumerator, <Trellis>inputs.get_trellis(index), <PathSet>slot.paths, k, within)
    return results


def decode_best_paths(InputChunk inputs):
    """Return the score, length and concatenated states of each best path. Failures go to `inputs.errors`."""
    scores, lengths = np.empty(inputs.count), np.empty(inputs.count, np.int64)
    if inputs.representative is None:
        return scores, lengths, None
    originals = dict(inputs.get_trellises()) if has_bandable_input(inputs) else {}
    if originals:
        inputs.replace(prune_for_viterbi)
    cdef ChunkDecoder chunk = ChunkDecoder(inputs)
    cdef PathSet paths = create_path_set(inputs.representative.graph, 0)
    states = np.empty(inputs.positions, f"u{paths.width}")
    cdef char* out = <char*>get_data_pointer(states)
    cdef double* score = <double*>get_data_pointer(scores)
    cdef int64_t* length = <int64_t*>get_data_pointer(lengths)
    cdef Py_ssize_t index
    for index in range(inputs.count):
        chunk.slots[index], length[index] = ResultSlot(NULL, out, -INFINITY), inputs.items[index].length
        out += length[index] * paths.width
    cdef LaneBatcher batcher = chunk.create_lane_batcher()
    with nogil:
        decode_lane_batches(chunk, batcher)
        for index in range(inputs.count):
            score[index] = chunk.slots[index].score
            if not inputs.items[index].done:
                paths.length, paths.count = length[index], 0
                search_paths(chunk.enumerator, <Trellis>inputs.get_trellis(index), paths, 1, INFINITY)
                score[index] = paths.entries[0].score if paths.count else -INFINITY
                memcpy(chunk.slots[index].states, paths.pool, length[index] * paths.width * paths.count)
    for index in range(inputs.count):
        if (
            length[index] and score[index] > -INFINITY
            and has_precision_loss(<Trellis>inputs.get_trellis(index), score[index])
        ):
            score[index] = -INFINITY
    inputs.add_score_offsets(score)
    for index in range(inputs.count):
        if length[index] and score[index] == -INFINITY:
            inputs.errors[index] = diagnose_failure(originals.get(index) or <Trellis>inputs.get_trellis(index))
    return scores, lengths, states
