"""The arithmetic on a family's parameters that each EM iteration repeats, without the overhead of NumPy calls."""

from libc.math cimport INFINITY, M_PI, sqrt

from kbest._engine.support.logarithm cimport compute_log

include "../_engine/support/arrays.pxi"

# A few points may be close by chance, so the floor on a standard deviation decreases with the state's weight: from
# this fraction of the noise scale for one point, to a hundredth of that for ten or more.
cdef double STD_FLOOR_FOR_ONE_POINT = 0.1

CANCELLATION_MARGIN = 1e-14  # bounds the relative rounding error of a scatter after a large shift of a mean


def create_family(cls, dict fields):
    """Return `cls(**fields)` for an M step's results, which it retains. The first array has a row per state."""
    family = object.__new__(cls)
    cdef dict attributes = family.__dict__
    cdef const double* values
    cdef Py_ssize_t size, i
    for name, value in fields.items():
        if isinstance(value, ndarray):
            size = value.size
            value = read_floats(value, size, &values)
            for i in range(size):
                if not abs(values[i]) < INFINITY:
                    return cls(**fields)  # raises
            value.setflags(False)
            value = value.view()
            attributes.setdefault("_state_count", len(value))
        attributes[name] = value
    return family


def shift_means(means, statistics, bint is_frozen):
    """Return the new means and the scatter about them, from the `statistics` of a `Gaussian` with `means`."""
    weights, sums, products = statistics
    cdef Py_ssize_t size = means.size, d = size // len(means), width = d if products.ndim == 3 else 1, i, j, cell
    cdef const double* mean
    cdef const double* weight
    cdef const double* total
    cdef const double* product
    cdef double* new_mean
    cdef double* scatter
    cdef double margin = CANCELLATION_MARGIN, shift
    means, weights = read_floats(means, size, &mean), read_floats(weights, size, &weight)
    sums, products = read_floats(sums, size, &total), read_floats(products, size * width, &product)
    results = create_floats(means.shape, &new_mean), create_floats(products.shape, &scatter)
    for j in range(size):
        shift = total[j] / weight[j] if weight[j] > 0 and not is_frozen else 0
        new_mean[j] = mean[j] + shift
        for i in range(j - j % width, j - j % width + width):
            cell = i * width + j % width
            scatter[cell] = product[cell] * (1 + margin if i == j else 1) - total[i] * shift
    return results


def estimate_variances(scatter, weights, previous, safeguards):
    """Estimate variances from (..., d) sums of squares. The features are pooled if `previous` is spherical."""
    cdef Py_ssize_t size = previous.size, pooled_count = scatter.size // size, i, j
    cdef const double* squares
    cdef const double* weight
    cdef const double* before
    cdef double* estimates
    cdef double total
    scatter = read_floats(scatter, size * pooled_count, &squares)
    weights, previous = read_floats(weights, size * pooled_count, &weight), read_floats(previous, size, &before)
    result = create_floats(previous.shape, &estimates)
    cdef Py_ssize_t width = scatter.shape[scatter.ndim - 1] // pooled_count
    cdef VarianceFloor floor = VarianceFloor(safeguards, width, size)
    for i in range(size):
        estimates[i] = total = 0
        for j in range(i * pooled_count, (i + 1) * pooled_count):
            estimates[i] += squares[j]
            total += weight[j]
        estimates[i] = floor.apply(i, estimates[i] / total if total > 0 else before[i], before[i], total)
    return result


def floor_variances(estimates, previous, weights, safeguards):
    """Implement `Safeguards.variances` for arrays of one shape."""
    cdef Py_ssize_t size = estimates.size, i
    cdef const double* estimate
    cdef const double* before
    cdef const double* weight
    cdef double* out
    cdef VarianceFloor floor = VarianceFloor(safeguards, estimates.shape[estimates.ndim - 1], size)
    result, estimates = create_floats(estimates.shape, &out), read_floats(estimates, size, &estimate)
    previous, weights = read_floats(previous, size, &before), read_floats(weights, size, &weight)
    for i in range(size):
        out[i] = floor.apply(i, estimate[i], before[i], weight[i])
    return result


cdef class VarianceFloor:
    """The floors of `size` variances in rows of `width`, which is the feature count, or 1 for spherical variances."""

    cdef object scale_array, rounding_array
    cdef const double* scales
    cdef const double* roundings
    cdef Py_ssize_t width, rounding_count

    def __cinit__(self, safeguards, Py_ssize_t width, Py_ssize_t size):
        scale, rounding = safeguards.scale, safeguards.rounding
        if len(scale) != width:
            scale, rounding = np.full(width, scale.min()), np.min(rounding)
        self.width, self.rounding_count = width, getattr(rounding, "size", 1)
        if self.rounding_count != 1 and self.rounding_count != width:
            self.rounding_count = size
        self.scale_array = read_floats(scale, width, &self.scales)
        self.rounding_array = read_floats(rounding, self.rounding_count, &self.roundings)

    cdef inline double apply(self, Py_ssize_t index, double estimate, double previous, double weight) noexcept:
        weight = min(max(weight, 1), 10)
        cdef double deviation = self.scales[index % self.width] * STD_FLOOR_FOR_ONE_POINT / (weight * weight)
        cdef double floor = min(max(deviation * deviation, self.roundings[index % self.rounding_count]), previous)
        return floor if estimate < floor else estimate


def estimate_rates(rates, statistics, double min_rate, double min_count):
    """Run the M step of `Poisson`. The floor is `min_rate`, plus the rate at which a state's count is `min_count`."""
    weights, sums = statistics
    cdef Py_ssize_t size = rates.size, i
    cdef const double* rate
    cdef const double* weight
    cdef const double* total
    cdef double* out
    result, rates = create_floats(rates.shape, &out), read_floats(rates, size, &rate)
    weights, sums = read_floats(weights, size, &weight), read_floats(sums, size, &total)
    for i in range(size):
        out[i] = rate[i]
        if weight[i] > 0:
            out[i] = max(total[i] / weight[i], min(rate[i], min_rate + min_count / weight[i]))
    return result


def compute_rate_terms(rates):
    """Return the logs of the (m, d) or (m,) Poisson `rates` as (m, d), and minus each state's total rate."""
    cdef Py_ssize_t m = len(rates), d = rates.size // m, state, i
    cdef const double* rate
    cdef double* slope
    cdef double* constant
    rates = read_floats(rates, m * d, &rate)
    results = create_floats((m, d), &slope), create_floats(m, &constant)
    for state in range(m):
        constant[state] = 0
        for i in range(state * d, (state + 1) * d):
            slope[i] = compute_log(rate[i])
            constant[state] -= rate[i]
    return results


def compute_diagonal_whitening(values, Py_ssize_t d, bint are_variances):
    """Return sqrt(1/2) over the standard deviations as (m, d), and the (m,) log normalizing constants.

    `values` holds variances or standard deviations: d for each state, or one if they are spherical.
    """
    cdef Py_ssize_t m = len(values), size = values.size, state, i
    cdef const double* value
    cdef double* factor
    cdef double* constant
    cdef double deviation
    values = read_floats(values, m if size == m else m * d, &value)
    results = create_floats((m, d), &factor), create_floats(m, &constant)
    for state in range(m):
        constant[state] = 0
        for i in range(state * d, (state + 1) * d):
            deviation = value[state if size == m else i]
            deviation = sqrt(deviation) if are_variances else deviation
            factor[i] = 1 / deviation * sqrt(0.5)
            constant[state] -= compute_log(sqrt(2 * M_PI) * deviation)
    return results
