"""The compiled base class and factory of `Paths`: a 1.3-1.6x speedup on `decode_batch` of short inputs."""

cimport cython
from libc.math cimport INFINITY

from kbest._engine.kernels.failure cimport diagnose_failure, has_precision_loss
from kbest._engine.pathset cimport PathSet
from kbest._engine.trellis.input_chunk cimport InputChunk
from kbest._engine.trellis.trellis cimport Trellis


cdef class Result:
    """Result(path_set, encoder, trellis=None, offset=0, repeats=False, ranks=None, cache=None)\n--\n
    The fields of a `Paths`. The first line is the signature that `inspect` reads.
    """

    def __init__(
        self, PathSet path_set not None, encoder, Trellis trellis=None, Py_ssize_t offset=0, bint repeats=False,
        ranks=None, dict cache=None,
    ):
        self._path_set, self._label_encoder, self._trellis, self.offset = path_set, encoder, trellis, offset
        self._repeats, self._ranks, self.cache = repeats, ranks, cache

    @property
    def _cache(self):
        if self.cache is None:
            self.cache = {}
        return self.cache

    @property
    def states(self):
        """(k, n) states in the smallest unsigned dtype, built on first access."""
        if self.built_states is None:
            self.built_states = self._label_encoder.to_public_states(self.require_states().build_states(self._ranks))
        return self.built_states

    def _require_states(self):
        return self.require_states()

    cdef PathSet require_states(self):
        if self._path_set.entries[0].run < 0:
            self._path_set.load_states()
        return self._path_set


@cython.final
cdef class PathsFactory:
    """Creates the results of one model, as instances of `result_type`."""

    def __cinit__(self, result_type, encoder):
        self.result_type, self.encoder = result_type, encoder

    cpdef Result create_paths(self, PathSet paths, Trellis trellis, bint repeats):
        cdef double offset = trellis.score_offset if trellis.matrix.has_offsets or trellis.matrix.cells == NULL else 0
        while paths.count and paths.entries[paths.count - 1].score + offset == -INFINITY:
            paths.count -= 1
        if not paths.count or has_precision_loss(trellis, paths.entries[0].score):
            raise diagnose_failure(trellis)
        cdef Result result = <Result>Result.__new__(self.result_type)
        result._path_set = paths if trellis.graph.origin == NULL else paths.project_to_base(trellis.graph, trellis.base)
        result._label_encoder, result._trellis, result._repeats = self.encoder, trellis, repeats
        return result

    def create_batch_paths(self, list path_sets, InputChunk inputs):
        """Return the result of each input. An input without a path gets an entry in `inputs.errors`."""
        cdef list results = []
        cdef Py_ssize_t index
        cdef PathSet paths
        for index, paths in enumerate(path_sets):
            try:
                results.append(
                    None if paths is None else self.create_paths(paths, <Trellis>inputs.items[index].trellis, False)
                )
            except ValueError as error:
                inputs.errors[index] = error.with_traceback(None)
                results.append(None)
        return results
