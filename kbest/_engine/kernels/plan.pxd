# A graph's transition matrix, laid out for SIMD matrix-vector products.
#
# A sparse plan processes one *block*, a vector of targets, at a time. Each *term* of a block adds at most one edge per
# lane, either from a *window* of adjacent sources (one load and one permute, which covers chains, bands and fan-outs)
# or by a gather. A *hub* is one target with many sources, whose edges are distributed over the lanes. A *run* is a
# sequence of blocks that differ only by constant strides. In a unit-stride run, each term is a diagonal or has a single
# source, and needs no permute.
#
# A *panel* is PANEL vectors of targets, with a row of weights for each source. A dense graph consists of panels over
# all sources. A sparse graph has panels where adjacent targets share most of their sources, as in a wide band. These
# read one vector of sources at a time, and the rows of one such vector are a *tile*.

from libc.stdint cimport int32_t

from kbest._engine.trellis.graph cimport Graph

cdef enum:
    PANEL = 4                              # vectors of targets that fit in registers
    MAX_LANES = 8
    MAX_TERMS_PER_RUN = 4
    MIN_SCAN_LINKS = 12                    # shorter chains do not use the prefix scan


cdef struct TargetBlock:
    int32_t target                         # the first target of the vector, or the hub
    int32_t n_windows, n_gathers           # the numbers of terms; windows come first
    # The number of blocks in the run that begins here, or 0. For a hub: its leading terms with consecutive sources.
    int32_t run
    bint unit_stride                       # of the run that begins here


cdef struct Panel:
    int32_t target                         # the first target
    int32_t n_tiles


cdef struct SilentChain:                   # a path of edges through evenly spaced silent states
    int32_t source, step, n_links
    # The index of the first link's weight. Weights are stored in the order of their targets. In a scanned chain, each
    # weight is in its target's lane, and the weights are padded to full vectors.
    Py_ssize_t weight


cdef class Plan:
    cdef Py_ssize_t lanes
    cdef TargetBlock* blocks               # (n_blocks + n_hubs,)
    cdef Py_ssize_t n_blocks, n_hubs, n_terms, n_windows
    cdef int32_t* offsets                  # (n_windows,) the first source of each window
    cdef int32_t* patterns                 # per term: 2 * lanes indices for vpermute_window, or a gather's sources
    cdef int32_t* edge_index               # (n_terms, lanes) the edge in each lane, or -1
    cdef double* ones                      # in a label plan, 1 where a lane holds an edge, else 0


cdef class TransitionLayout:               # the storage index of each edge, independent of the weights
    cdef Plan emitting                     # edges into emitting states; None if they are dense
    cdef Panel* panels                     # of a sparse graph; `emitting` excludes their targets
    cdef int32_t* tile_sources             # (n_tiles,) the first source of each tile, in panel order
    cdef Py_ssize_t n_panels, n_tiles
    cdef Plan silent                       # edges from emitting to silent states, or None
    cdef SilentChain* chains               # in topological order
    cdef Py_ssize_t n_chains

    # The weights are stored in this order: `emitting`, `panels`, `silent`, `chains`.
    cdef int32_t* edge_index               # each weight's edge in the forward graph, or -1
    cdef Py_ssize_t n_weights, panel_offset, silent_offset


cdef inline bint is_scanned(SilentChain chain) noexcept nogil:
    return chain.n_links >= MIN_SCAN_LINKS and (chain.step == 1 or chain.step == -1)


cdef inline Py_ssize_t get_weight_index(SilentChain chain, Py_ssize_t link) noexcept nogil:
    return chain.weight + (link if chain.step > 0 else -link)


cdef Plan build_label_plan(Graph graph, Py_ssize_t n_labels)
