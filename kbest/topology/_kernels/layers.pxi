# The forward pass of a `Network`, in one call without the GIL.

cimport cython
from libc.math cimport INFINITY, exp, log
from libc.stdint cimport uint8_t
from libc.string cimport memcpy, memset

from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity

CONTEXT_LAYER = 3       # the first layer whose input includes the global mean and maximum of each channel
MAX_FAR_RESIDUES = 200  # caps the total weight of the residues that are far from a membrane
MAX_SIGNAL_LENGTH = 70

cdef Py_ssize_t context_layer = CONTEXT_LAYER
cdef Py_ssize_t max_far_residues = MAX_FAR_RESIDUES, max_signal_length = MAX_SIGNAL_LENGTH

cdef enum:
    CODE_COUNT = 21
    SCALE_COUNT = 4
    FEATURE_COUNT = 2 * SCALE_COUNT + 1
    MAX_DISTANCE = 1000     # from a terminus; at this distance, every proximity is below MIN_PROXIMITY
    MAX_FEATURE_LENGTH = 1500

cdef double MIN_PROXIMITY = 1e-5  # a lower one is 0, which avoids denormals
cdef float PROXIMITIES[MAX_DISTANCE + 1][SCALE_COUNT]


cdef void fill_proximities() noexcept:
    cdef double[SCALE_COUNT] scales = [2, 8, 25, 80]
    cdef Py_ssize_t distance, i
    cdef double proximity
    for distance in range(MAX_DISTANCE + 1):
        for i in range(SCALE_COUNT):
            proximity = exp(-distance / scales[i])
            PROXIMITIES[distance][i] = proximity if proximity > MIN_PROXIMITY else 0


fill_proximities()


cdef struct Parameters:  # the fields of `Weights`
    const float* residues
    const float* places
    const float* filters
    const float* biases
    const float* context
    const float* output
    const float* emissions
    Py_ssize_t layer_count, channel_count, column_count


cdef void fill_position_features(float* features, Py_ssize_t length) noexcept nogil:
    cdef float length_feature = log(min(length, MAX_FEATURE_LENGTH) / 300.0) / 2
    cdef Py_ssize_t t
    for t in range(length):
        memcpy(features, PROXIMITIES[min(t, MAX_DISTANCE)], SCALE_COUNT * sizeof(float))
        memcpy(features + SCALE_COUNT, PROXIMITIES[min(length - 1 - t, MAX_DISTANCE)], SCALE_COUNT * sizeof(float))
        features[2 * SCALE_COUNT] = length_feature
        features += FEATURE_COUNT


def compute_position_features(Py_ssize_t length):
    """Return each residue's proximity to both termini on four scales, and the log of `length`."""
    features = empty((length, FEATURE_COUNT), FLOAT32)
    fill_position_features(get_floats(features, length * FEATURE_COUNT), length)
    return features


cdef inline void add_floats(float* totals, const float* terms, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        totals[i] += terms[i]


cdef void add_embeddings(
    float* rows, Py_ssize_t length, Py_ssize_t width, const float* embeddings, const uint8_t* codes
) noexcept nogil:
    """Add `embeddings[codes]` to `rows`. The last embedding serves all higher codes."""
    cdef Py_ssize_t t
    for t in range(length):
        add_floats(rows + t * width, embeddings + min(codes[t], CODE_COUNT - 1) * width, width)


cdef void add_context(
    float* hidden, Py_ssize_t length, Py_ssize_t width, const float* context, double* sums
) noexcept nogil:
    """Add the projection of each channel's mean and maximum to every row. `sums` is scratch for 3 * width items."""
    cdef float* means = <float*>(sums + width)
    cdef float* maxima = means + width
    cdef float* projected = maxima + width
    cdef Py_ssize_t t, channel
    for channel in range(width):
        sums[channel], maxima[channel] = 0, -INFINITY
    for t in range(length):
        for channel in range(width):
            sums[channel] += hidden[t * width + channel]
        for channel in range(width):
            maxima[channel] = max(maxima[channel], hidden[t * width + channel])
    for channel in range(width):
        means[channel] = sums[channel] / length
    multiply_windows(Windows(means, 2 * width, 1, 0), 1, context, width, projected)
    for t in range(length):
        add_floats(hidden + t * width, projected, width)


cdef void add_activations(
    float* hidden, Py_ssize_t length, Py_ssize_t width, const float* products, const float* bias
) noexcept nogil:
    """Add ReLU(products + bias) to `hidden`."""
    cdef Py_ssize_t t, channel
    cdef float value, zero = 0
    for t in range(length):
        for channel in range(width):
            value = products[t * width + channel] + bias[channel]
            hidden[t * width + channel] += zero if value < zero else value


cdef int run_layers(
    Parameters parameters, const uint8_t* codes, Py_ssize_t length, const float* projected, float* scores
) except -1 nogil:
    cdef Py_ssize_t width = parameters.channel_count, layer, dilation = 1
    cdef Py_ssize_t padding = min(<Py_ssize_t>1 << min(parameters.layer_count - 1, 30), length) * width
    cdef Py_ssize_t scratch_size = max(length * max(width, <Py_ssize_t>FEATURE_COUNT), 6 * width)
    cdef float* scratch = NULL
    reserve_capacity(&scratch, scratch_size + length * width + 2 * padding, sizeof(float))
    cdef float* hidden = scratch + scratch_size + padding
    memset(hidden - padding, 0, padding * sizeof(float))
    memset(hidden + length * width, 0, padding * sizeof(float))

    fill_position_features(scratch, length)
    multiply_windows(Windows(scratch, FEATURE_COUNT, 1, 0), length, parameters.places, width, hidden)
    add_embeddings(hidden, length, width, parameters.residues, codes)
    if projected != NULL:
        add_floats(hidden, projected, length * width)
    for layer in range(parameters.layer_count):
        if layer == context_layer:
            add_context(hidden, length, width, parameters.context, <double*>scratch)
        multiply_windows(
            Windows(hidden - dilation * width, width, 3, dilation), length,
            parameters.filters + layer * 3 * width * width, width, scratch,
        )
        add_activations(hidden, length, width, scratch, parameters.biases + layer * width)
        dilation = min(2 * dilation, length)  # a larger one would also read only zeros
    multiply_windows(Windows(hidden, width, 1, 0), length, parameters.output, parameters.column_count, scores)
    add_embeddings(scores, length, parameters.column_count, parameters.emissions, codes)
    release_array(scratch)
    return 0


cdef void shrink_to_mean(
    float* scores, Py_ssize_t length, Py_ssize_t width, const Py_ssize_t* columns, const float* floors, Py_ssize_t count
) noexcept nogil:
    """In each row, scale the deviations of `columns` from their mean by max(floors, MAX_FAR_RESIDUES / length)."""
    cdef float mean, one = 1, retained_fraction = <double>max_far_residues / length
    cdef Py_ssize_t i, _
    for _ in range(length):
        mean = 0
        for i in range(count):
            mean += scores[columns[i]]
        mean /= count
        for i in range(count):
            scores[columns[i]] += (mean - scores[columns[i]]) * (one - max(floors[i], retained_fraction))
        scores += width


cdef int copy_columns(Py_ssize_t** out, columns, Py_ssize_t width) except -1:
    """Copy the indices `columns` to the dynamic array `out`, after checking that they are below `width`."""
    cdef Py_ssize_t i, column
    reserve_capacity(out, len(columns), sizeof(Py_ssize_t))
    for i, column in enumerate(columns):
        if not 0 <= column < width:
            raise ValueError(f"expected a score column below {width}, not {column}: construct a new Network")
        out[0][i] = column
    return 0


@cython.final
cdef class NetworkKernel:
    """Scores proteins with the arrays of a `Network`, which it does not copy."""

    cdef tuple arrays  # owns `parameters` and `far_floors`
    cdef Parameters parameters
    cdef const float* far_floors
    cdef Py_ssize_t* far_columns
    cdef Py_ssize_t* signal_columns
    cdef Py_ssize_t far_count, signal_count

    def __cinit__(self, weights, far_columns, far_floors, signal_columns):
        self.arrays = weights, far_floors
        residues, places, filters, biases, context, output, emissions = weights
        cdef Py_ssize_t layer_count = len(filters), c = len(output), m = output.shape[1]
        self.parameters = Parameters(
            get_floats(residues, CODE_COUNT * c), get_floats(places, FEATURE_COUNT * c),
            get_floats(filters, layer_count * 3 * c * c), get_floats(biases, layer_count * c),
            get_floats(context, 2 * c * c), get_floats(output, c * m), get_floats(emissions, CODE_COUNT * m),
            layer_count, c, m,
        )
        self.far_count, self.signal_count = len(far_columns), len(signal_columns)
        self.far_floors = get_floats(far_floors, self.far_count)
        copy_columns(&self.far_columns, far_columns, m)
        copy_columns(&self.signal_columns, signal_columns, m)

    def __dealloc__(self):
        release_array(self.far_columns)
        release_array(self.signal_columns)

    def compute_scores(self, codes, projected=None):
        """Return the (n, m) scores of the uint8 `codes`. `projected`, (n, c), is added to their embeddings."""
        cdef Py_ssize_t length = len(codes), m = self.parameters.column_count, t, i
        cdef const uint8_t* code = <uint8_t*>get_data_pointer(codes)
        cdef const float* offsets = (
            NULL if projected is None else get_floats(projected, length * self.parameters.channel_count)
        )
        scores = empty((length, m), FLOAT32)
        cdef float* out = <float*>get_data_pointer(scores)
        with nogil:
            run_layers(self.parameters, code, length, offsets, out)
            if self.far_count and length > max_far_residues:
                shrink_to_mean(out, length, m, self.far_columns, self.far_floors, self.far_count)
            for t in range(max_signal_length, length):
                for i in range(self.signal_count):
                    out[t * m + self.signal_columns[i]] = -INFINITY
        return scores
