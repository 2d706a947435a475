"""Compiles a graph into the layout that plan.pxd describes, in time linear in the number of edges."""

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t
from libc.string cimport memcmp, memmove

from kbest._engine.support.interrupts cimport check_interrupt, poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.graph cimport Graph

import numpy as np

from kbest._engine.support.cpu import LANES

cdef enum:
    GATHER_COST = 4         # relative to a window
    MIN_HUB_DEGREE = 8      # fewer sources do not amortise the horizontal reduction
    MIN_RUN_LENGTH = 3      # blocks
    SMALL_GRAPH_STATES = 8  # graphs up to this size are always dense
    MAX_CELLS_PER_EDGE = 4  # a matrix with no more cells per edge is dense
    MIN_PANEL_ROWS = 16     # of a sparse graph's panel
    MIN_FILL_PERCENT = 60   # of a sparse graph's panel
    MIN_DIAGONAL_FILL_PERCENT = 75


cdef struct LaneLists:  # a predecessor list for each lane
    int64_t begin[MAX_LANES]
    int64_t end[MAX_LANES]
    int64_t step


cdef struct Diagonals:
    int count
    int32_t offsets[MAX_TERMS_PER_RUN]  # source minus target, ascending


@cython.final
cdef class EdgeSelection:
    """The edges that one plan covers, as a predecessor list with ascending sources for each of `n_targets` targets."""

    cdef Py_ssize_t n_targets
    cdef int64_t* begins  # (n_targets + 1,)
    cdef int32_t* source
    cdef int32_t* edge    # each edge's index in the forward graph

    def __cinit__(self, Py_ssize_t n_targets, Py_ssize_t max_edges):
        self.n_targets = n_targets
        reserve_capacity(&self.begins, n_targets + 1, sizeof(int64_t))
        reserve_capacity(&self.source, max_edges, sizeof(int32_t))
        reserve_capacity(&self.edge, max_edges, sizeof(int32_t))
        self.begins[0] = 0

    def __dealloc__(self):
        release_array(self.begins)
        release_array(self.source)
        release_array(self.edge)


cdef EdgeSelection select_edges(Graph graph, const int64_t* edge_index, bint into_silent):
    """Select the edges into emitting states, or with `into_silent`, those from emitting into silent states."""
    cdef EdgeSelection edges = EdgeSelection(graph.stride, graph.n_edges)
    cdef Py_ssize_t count = 0, j, e
    for j in range(graph.stride):
        if j < graph.n_states and (graph.rank[j] != 0) == into_silent:
            for e in range(graph.indptr[j], graph.indptr[j + 1]):
                edges.source[count], edges.edge[count] = graph.source[e], e if edge_index == NULL else edge_index[e]
                count += not (into_silent and graph.rank[graph.source[e]])
        edges.begins[j + 1] = count
    return edges


cdef Plan build_plan(
    EdgeSelection edges, Py_ssize_t source_stride, Py_ssize_t first, bint skip_empty, const Panel* panels,
    Py_ssize_t n_panels,
):
    """Plan the targets from `first`, except those of `panels`, and with `skip_empty`, vectors that have no edge."""
    cdef Plan plan = Plan.__new__(Plan)
    cdef const int64_t* begins = edges.begins
    cdef Py_ssize_t lanes = LANES, target = first // lanes * lanes, panel = 0, lane, degree, total, estimated_ns = 0
    cdef LaneLists lists
    cdef Diagonals diagonals = find_diagonals(edges)
    cdef list hubs = []
    plan.lanes, lists.step = lanes, 1
    reserve_terms(plan, max(begins[edges.n_targets], diagonals.count * edges.n_targets) // lanes)  # an estimate
    reserve_capacity(&plan.blocks, edges.n_targets // lanes, sizeof(TargetBlock))  # hubs may add more
    while target < edges.n_targets:
        if panel < n_panels and panels[panel].target == target:
            target, panel = target + PANEL * lanes, panel + 1
            continue
        total = begins[target + lanes] - begins[target]
        for lane in range(lanes):
            lists.begin[lane], lists.end[lane] = begins[target + lane], begins[target + lane + 1]
            degree = lists.end[lane] - lists.begin[lane]
            if degree >= MIN_HUB_DEGREE and degree * (lanes - 1) > 4 * (total - degree):
                hubs.append(target + lane)
                lists.end[lane] = lists.begin[lane]
        if total or not skip_empty:
            if not add_diagonal_block(plan, target, edges, &diagonals, source_stride):
                add_block(plan, target, lists, edges.source, edges.edge, source_stride)
            plan.n_blocks += 1
        target += lanes
        poll_interrupt(&estimated_ns, 100 + 20 * total)
    lists.step = lanes
    for target in hubs:
        for lane in range(lanes):
            lists.begin[lane], lists.end[lane] = begins[target] + lane, begins[target + 1]
        add_block(plan, target, lists, edges.source, edges.edge, source_stride)
        plan.n_hubs += 1
    find_runs(plan)
    return plan


cdef inline int reserve_terms(Plan plan, Py_ssize_t count) except -1:
    """Reserve `count` further terms."""
    reserve_capacity(&plan.offsets, plan.n_windows + count, sizeof(int32_t))
    reserve_capacity(&plan.patterns, (plan.n_terms + plan.n_windows + 2 * count) * plan.lanes, sizeof(int32_t))
    return reserve_capacity(&plan.edge_index, (plan.n_terms + count) * plan.lanes, sizeof(int32_t))


cdef class Plan:
    def __dealloc__(self):
        release_array(self.blocks)
        release_array(self.offsets)
        release_array(self.patterns)
        release_array(self.edge_index)
        release_array(self.ones)


cdef Diagonals find_diagonals(EdgeSelection edges) noexcept:
    """Return the diagonals of the edges if they are few and nearly full, as in CTC. Otherwise the count is 0."""
    cdef Diagonals diagonals
    cdef Py_ssize_t j, e, i
    cdef int32_t offset
    diagonals.count = 0
    for j in range(edges.n_targets):
        i = 0
        for e in range(edges.begins[j], edges.begins[j + 1]):
            offset = edges.source[e] - j
            while i < diagonals.count and diagonals.offsets[i] < offset:
                i += 1
            if i == diagonals.count or diagonals.offsets[i] != offset:
                if diagonals.count == MAX_TERMS_PER_RUN:
                    diagonals.count = 0
                    return diagonals
                memmove(diagonals.offsets + i + 1, diagonals.offsets + i, (diagonals.count - i) * sizeof(int32_t))
                diagonals.offsets[i] = offset
                diagonals.count += 1
    if 100 * edges.begins[edges.n_targets] < MIN_DIAGONAL_FILL_PERCENT * diagonals.count * edges.n_targets:
        diagonals.count = 0
    return diagonals


# Full diagonals make one unit-stride run, where the greedy cover would need permutes and break at each missing edge.
cdef bint add_diagonal_block(
    Plan plan, Py_ssize_t target, EdgeSelection edges, const Diagonals* diagonals, Py_ssize_t stride
) except -1:
    """Add a block with one term per diagonal. Return False if there is none, or if one leaves the column."""
    cdef Py_ssize_t lanes = plan.lanes, count = diagonals.count, term, lane, e, stop
    if not count or target + diagonals.offsets[0] < 0 or target + diagonals.offsets[count - 1] + lanes > stride:
        return False
    reserve_terms(plan, count)
    cdef bint windows = lanes > 2
    cdef int32_t* pattern = plan.patterns + (plan.n_terms + plan.n_windows) * lanes
    cdef int32_t* edge_index = plan.edge_index + plan.n_terms * lanes
    cdef bint has_edge
    for lane in range(lanes):
        e, stop = edges.begins[target + lane], edges.begins[target + lane + 1]
        for term in range(count):
            has_edge = e < stop and edges.source[e] == target + lane + diagonals.offsets[term]
            edge_index[term * lanes + lane] = edges.edge[e] if has_edge else -1
            e += has_edge
    for term in range(count):
        plan.offsets[plan.n_windows + term] = target + diagonals.offsets[term]
        for lane in range(2 * lanes if windows else lanes):
            pattern[lane] = lane if windows else target + diagonals.offsets[term] + lane
        pattern += 2 * lanes if windows else lanes
    plan.n_terms += count
    plan.n_windows += count * windows
    plan.blocks[plan.n_blocks] = TargetBlock(target, count * windows, count * (not windows), 0, False)
    return True


cdef int add_block(
    Plan plan, Py_ssize_t target, LaneLists lists, const int32_t* source, const int32_t* edge, Py_ssize_t stride
) except -1:
    """Cover `lists` with windows, or with gathers if that is cheaper."""
    cdef Py_ssize_t terms = plan.n_terms, windows = plan.n_windows, max_cost = 0, lane
    cdef TargetBlock block = TargetBlock(target, 0, 0, 0, False)
    if plan.lanes > 2:
        for lane in range(plan.lanes):
            max_cost = max(max_cost, lists.end[lane] - lists.begin[lane])
        max_cost = GATHER_COST * ((max_cost + lists.step - 1) // lists.step)
        block.n_windows = cover_edges(plan, lists, source, edge, stride, True, max_cost)
    if block.n_windows == max_cost:
        plan.n_terms, plan.n_windows, block.n_windows = terms, windows, 0
        block.n_gathers = cover_edges(plan, lists, source, edge, stride, False, INT32_MAX)
    reserve_capacity(&plan.blocks, plan.n_blocks + plan.n_hubs + 1, sizeof(TargetBlock))
    plan.blocks[plan.n_blocks + plan.n_hubs] = block
    return 0


cdef struct PlanCursor:  # at the first term of a block
    TargetBlock* block
    const int32_t* offsets
    const int32_t* patterns


cdef inline Py_ssize_t count_terms(PlanCursor cursor) noexcept:
    return cursor.block.n_windows + cursor.block.n_gathers


cdef inline PlanCursor get_next_block(PlanCursor cursor, Py_ssize_t lanes) noexcept:
    cdef Py_ssize_t n_windows = cursor.block.n_windows
    return PlanCursor(
        cursor.block + 1, cursor.offsets + n_windows, cursor.patterns + (count_terms(cursor) + n_windows) * lanes
    )


cdef inline Py_ssize_t get_source(PlanCursor cursor, Py_ssize_t lanes, Py_ssize_t term, Py_ssize_t lane) noexcept:
    if cursor.block.n_windows:
        return cursor.offsets[term] + cursor.patterns[2 * (term * lanes + lane)] // 2
    return cursor.patterns[term * lanes + lane]


cdef bint has_sources(PlanCursor cursor, Py_ssize_t lanes, Py_ssize_t term, Py_ssize_t first, Py_ssize_t step) noexcept:
    cdef Py_ssize_t lane
    for lane in range(lanes):
        if get_source(cursor, lanes, term, lane) != first + lane * step:
            return False
    return True


cdef bint is_run_continued(PlanCursor first, PlanCursor cursor, Py_ssize_t lanes, bint unit_stride) noexcept:
    cdef Py_ssize_t distance = cursor.block - first.block, count = count_terms(cursor), term, source, step
    if cursor.block.target != first.block.target + distance * lanes or count != count_terms(first):
        return False
    if count > MAX_TERMS_PER_RUN or (cursor.block.n_gathers and not (unit_stride and lanes == 2)):
        return False
    for term in range(count):
        if unit_stride:
            source = get_source(first, lanes, term, 0)
            step = get_source(first, lanes, term, 1) != source
            if not has_sources(cursor, lanes, term, source + distance * lanes * step, step):
                return False
        elif distance:
            step = first.offsets[count + term] - first.offsets[term]
            if cursor.offsets[term] != first.offsets[term] + distance * step:
                return False
    return unit_stride or not count or not memcmp(first.patterns, cursor.patterns, count * 2 * lanes * sizeof(int32_t))


cdef int32_t measure_run(Plan plan, PlanCursor first, bint unit_stride) noexcept:
    cdef PlanCursor cursor = first
    while cursor.block < plan.blocks + plan.n_blocks and is_run_continued(first, cursor, plan.lanes, unit_stride):
        cursor = get_next_block(cursor, plan.lanes)
    return cursor.block - first.block if cursor.block - first.block >= MIN_RUN_LENGTH else 0


cdef void find_runs(Plan plan) noexcept:
    """Find the regular regions, such as a profile's columns, in which kernels need not read the plan."""
    cdef Py_ssize_t lanes = plan.lanes, _
    cdef PlanCursor cursor = PlanCursor(plan.blocks, plan.offsets, plan.patterns)
    cdef TargetBlock* block
    while cursor.block < plan.blocks + plan.n_blocks:
        block = cursor.block
        block.run = measure_run(plan, cursor, True)
        block.unit_stride = block.run > 0
        if not block.unit_stride:
            block.run = measure_run(plan, cursor, False)
        for _ in range(max(block.run, 1)):
            cursor = get_next_block(cursor, lanes)
    for _ in range(plan.n_hubs):
        block = cursor.block
        while block.run < (block.n_gathers if lanes == 2 else block.n_windows):
            if not has_sources(cursor, lanes, block.run, get_source(cursor, lanes, 0, 0) + block.run * lanes, 1):
                break
            block.run += 1
        cursor = get_next_block(cursor, lanes)


cdef int32_t cover_edges(
    Plan plan, LaneLists lists, const int32_t* source, const int32_t* edge, Py_ssize_t stride,
    bint windows, int64_t max_terms,
) except -1:
    """Add terms until `lists` is exhausted or there are `max_terms`. Return the number added."""
    cdef Py_ssize_t lanes = plan.lanes, lane
    cdef int32_t count = 0, lowest, lane_source
    cdef int32_t* pattern
    while count < max_terms:
        lowest = INT32_MAX
        for lane in range(lanes):
            if lists.begin[lane] < lists.end[lane]:
                lowest = min(lowest, source[lists.begin[lane]])
        if lowest == INT32_MAX:
            break
        lowest = min(lowest, stride - lanes)
        reserve_terms(plan, 1)
        plan.offsets[plan.n_windows] = lowest
        pattern = plan.patterns + (plan.n_terms + plan.n_windows) * lanes
        for lane in range(lanes):
            lane_source, plan.edge_index[plan.n_terms * lanes + lane] = lowest, -1
            if lists.begin[lane] < lists.end[lane]:
                if not windows or source[lists.begin[lane]] < lowest + lanes:
                    lane_source = source[lists.begin[lane]]
                    plan.edge_index[plan.n_terms * lanes + lane] = edge[lists.begin[lane]]
                    lists.begin[lane] += lists.step
            if windows:
                pattern[2 * lane], pattern[2 * lane + 1] = 2 * (lane_source - lowest), 2 * (lane_source - lowest) + 1
            else:
                pattern[lane] = lane_source
        plan.n_terms += 1
        plan.n_windows += windows
        count += 1
    return count


cdef class TransitionLayout:
    def __init__(self, Graph forward, bint backward, Py_ssize_t first_target):
        cdef Py_ssize_t m = forward.n_states, stride = forward.stride, n_emitting = forward.n_edges, j, e
        for j in range(m if forward.n_silent else 0):
            for e in range(forward.indptr[j], forward.indptr[j + 1]):
                n_emitting -= forward.rank[forward.source[e] if backward else j] != 0
        cdef bint dense = (
            not first_target and (m <= SMALL_GRAPH_STATES or m * stride <= MAX_CELLS_PER_EDGE * n_emitting)
        )
        if dense:
            build_dense_layout(self, forward, backward)
            if not forward.n_silent:
                return

        cdef Graph graph = forward.get_reversed() if backward else forward
        cdef const int64_t* edge_index = <int64_t*>get_data_pointer(graph.order) if backward else NULL
        if not dense:
            build_sparse_layout(
                self, select_edges(graph, edge_index, False), first_target, not first_target and not graph.varying
            )
        if graph.n_silent:
            self.silent_offset = self.n_weights
            self.silent = build_plan(select_edges(graph, edge_index, True), stride, first_target, True, NULL, 0)
            append_weights(self, self.silent.edge_index, self.silent.n_terms * LANES)
            build_chain_layout(self, graph, edge_index)

    def __dealloc__(self):
        release_array(self.panels)
        release_array(self.tile_sources)
        release_array(self.chains)
        release_array(self.edge_index)


cdef int build_sparse_layout(
    TransitionLayout layout, EdgeSelection edges, Py_ssize_t first_target, bint with_panels
) except -1:
    cdef Py_ssize_t lanes = LANES, width = PANEL * lanes, panel
    cdef list cells = []
    for panel in range(edges.n_targets // width if with_panels else 0):
        if 100 * count_edges(edges, panel * width, width) >= MIN_FILL_PERCENT * MIN_PANEL_ROWS * width:
            add_panel(layout, edges, panel * width, cells)
    layout.emitting = build_plan(edges, edges.n_targets, first_target, False, layout.panels, layout.n_panels)
    append_weights(layout, layout.emitting.edge_index, layout.emitting.n_terms * lanes)
    layout.panel_offset = layout.n_weights
    for edge_index in cells:
        append_weights(layout, <int32_t*>get_data_pointer(edge_index), edge_index.size)
    return 0


cdef inline Py_ssize_t count_edges(EdgeSelection edges, Py_ssize_t first_target, Py_ssize_t width) noexcept:
    return edges.begins[first_target + width] - edges.begins[first_target]


cdef int add_panel(TransitionLayout layout, EdgeSelection edges, Py_ssize_t target, list cells) except -1:
    """Add the panel at `target` if its tiles are sufficiently full, and append their edge indices to `cells`."""
    cdef Py_ssize_t lanes = LANES, width = PANEL * lanes, count = 0, tile, j, e
    cdef int64_t next_edge[PANEL * MAX_LANES]
    cdef int32_t lowest
    for j in range(width):
        next_edge[j] = edges.begins[target + j]
    while True:  # merge the sorted lists into the distinct vectors of sources
        lowest = INT32_MAX
        for j in range(width):
            if next_edge[j] < edges.begins[target + j + 1]:
                lowest = min(lowest, edges.source[next_edge[j]])
        if lowest == INT32_MAX:
            break
        reserve_capacity(&layout.tile_sources, layout.n_tiles + count + 1, sizeof(int32_t))
        layout.tile_sources[layout.n_tiles + count] = lowest = lowest & -lanes
        count += 1
        if 100 * count_edges(edges, target, width) < MIN_FILL_PERCENT * count * lanes * width:
            return 0
        for j in range(width):
            while next_edge[j] < edges.begins[target + j + 1] and edges.source[next_edge[j]] < lowest + lanes:
                next_edge[j] += 1

    cells.append(np.full(count * lanes * width, -1, np.int32))
    cdef int32_t* cell = <int32_t*>get_data_pointer(cells[len(cells) - 1])
    cdef const int32_t* tile_source = layout.tile_sources + layout.n_tiles
    for j in range(width):
        tile = 0
        for e in range(edges.begins[target + j], edges.begins[target + j + 1]):
            while edges.source[e] >= tile_source[tile] + lanes:
                tile += 1
            cell[(tile * lanes + edges.source[e] - tile_source[tile]) * width + j] = edges.edge[e]
    reserve_capacity(&layout.panels, layout.n_panels + 1, sizeof(Panel))
    layout.panels[layout.n_panels] = Panel(target, count)
    layout.n_panels += 1
    layout.n_tiles += count
    return check_interrupt()


cdef int build_chain_layout(TransitionLayout layout, Graph graph, const int64_t* edge_index) except -1:
    links = np.empty(graph.n_edges, np.int32)
    cdef int32_t* link = <int32_t*>get_data_pointer(links)
    cdef SilentChain chain = SilentChain(0, 0, 0, 0)
    cdef Py_ssize_t i, e
    cdef int32_t source, target
    for i in range(graph.n_silent):
        target = graph.silent_order[i]
        for e in range(graph.indptr[target], graph.indptr[target + 1]):
            source = graph.source[e]
            if not graph.rank[source]:
                continue
            if source != chain.source + chain.n_links * chain.step or target - source != chain.step:
                add_chain(layout, chain, link)
                chain = SilentChain(source, target - source, 0, 0)
            link[chain.n_links] = e if edge_index == NULL else edge_index[e]
            chain.n_links += 1
    return add_chain(layout, chain, link)


cdef int add_chain(TransitionLayout layout, SilentChain chain, const int32_t* edges) except -1:
    cdef Py_ssize_t lanes = LANES, start = layout.n_weights, lowest, i
    if not chain.n_links:
        return 0
    cdef Py_ssize_t stop = start + chain.n_links
    chain.weight = start if chain.step > 0 else stop - 1
    if is_scanned(chain):
        lowest = min(chain.source, chain.source + chain.n_links * chain.step)
        lowest = (start + lanes - 1) // lanes * lanes + lowest % lanes  # the index of that state's weight
        chain.weight = lowest + 1 if chain.step > 0 else lowest + chain.n_links - 1
        stop = ((lowest + chain.n_links) // lanes + 1) * lanes + 1  # the scan reads one further weight
    reserve_capacity(&layout.edge_index, stop, sizeof(int32_t))
    for i in range(start, stop):
        layout.edge_index[i] = -1
    for i in range(chain.n_links):
        layout.edge_index[get_weight_index(chain, i)] = edges[i]
    reserve_capacity(&layout.chains, layout.n_chains + 1, sizeof(SilentChain))
    layout.chains[layout.n_chains] = chain
    layout.n_weights, layout.n_chains = stop, layout.n_chains + 1
    return 0


cdef int build_dense_layout(TransitionLayout layout, Graph forward, bint backward) except -1:
    """Store each panel as its own (source, target) matrix, so that the kernel reads sequentially."""
    cdef Py_ssize_t m = forward.n_states, panel_width = PANEL * LANES, state, source, target, begin, e, estimated_ns = 0
    layout.n_weights = m * forward.stride
    reserve_capacity(&layout.edge_index, layout.n_weights, sizeof(int32_t))
    for e in range(layout.n_weights):
        layout.edge_index[e] = -1
    for state in range(m):
        for e in range(forward.indptr[state], forward.indptr[state + 1]):
            source, target = forward.source[e], state
            if backward:
                source, target = target, source
            begin = target & -panel_width
            if not forward.rank[target]:
                layout.edge_index[begin * m + source * min(panel_width, forward.stride - begin) + target - begin] = e
        poll_interrupt(&estimated_ns, 2 * m)
    return 0


cdef int append_weights(TransitionLayout layout, const int32_t* edges, Py_ssize_t count) except -1:
    cdef Py_ssize_t i
    reserve_capacity(&layout.edge_index, layout.n_weights + count, sizeof(int32_t))
    for i in range(count):
        layout.edge_index[layout.n_weights + i] = edges[i]
    layout.n_weights += count
    return 0


cdef Plan build_label_plan(Graph graph, Py_ssize_t n_labels):
    """Return the plan that sums the states of each label."""
    cdef Py_ssize_t stop = (n_labels + LANES - 1) // LANES * LANES, i, j
    cdef EdgeSelection edges = EdgeSelection(stop, graph.n_states)
    cdef int64_t* begins = edges.begins
    for i in range(stop + 1):
        begins[i] = 0
    for j in range(graph.n_states):
        if graph.label[j] >= 0:
            begins[graph.label[j]] += 1
    for i in range(stop):
        begins[i + 1] += begins[i]
    for j in range(graph.n_states - 1, -1, -1):  # a counting sort, which moves each list's end to its beginning
        if graph.label[j] >= 0:
            begins[graph.label[j]] -= 1
            edges.source[begins[graph.label[j]]] = edges.edge[begins[graph.label[j]]] = j
    cdef Plan plan = build_plan(edges, graph.stride, 0, False, NULL, 0)
    reserve_capacity(&plan.ones, plan.n_terms * plan.lanes, sizeof(double))
    for i in range(plan.n_terms * plan.lanes):
        plan.ones[i] = plan.edge_index[i] >= 0
    return plan
