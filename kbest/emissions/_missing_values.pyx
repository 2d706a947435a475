"""Gaussian kernels for (n, d) observations in which NaN marks a missing value. The callers check the shapes."""

from libc.math cimport M_PI, isnan, log, sqrt
from libc.string cimport memcpy

import numpy as np

cdef double MIN_PIVOT_RATIO = 1e-4


def compute_diagonal_log_densities(
    const double[:, ::1] x, const double[:, ::1] means, const double[:, ::1] factors, const double[:, ::1] constants
):
    """Return (n, m) sums of constants - (factors (x - means))^2 over the observed features. Parameters are (d, m)."""
    cdef Py_ssize_t row, feature, state
    cdef double value, z
    result = np.zeros((x.shape[0], means.shape[1]))
    cdef double[:, ::1] densities = result
    with nogil:
        for row in range(x.shape[0]):
            for feature in range(x.shape[1]):
                value = x[row, feature]
                if not isnan(value):
                    for state in range(means.shape[1]):
                        z = (value - means[feature, state]) * factors[feature, state]
                        densities[row, state] += constants[feature, state] - z * z
    return result


def compute_diagonal_moments(const double[:, ::1] x, const double[:, ::1] posteriors, const double[:, ::1] means):
    """Return (3, d, m) weighted sums of 1, x - means and its square over the observed values. `means` is (d, m)."""
    cdef Py_ssize_t row, feature, state
    cdef double value, weight, residual
    result = np.zeros((3, means.shape[0], means.shape[1]))
    cdef double[:, :, ::1] moments = result
    with nogil:
        for row in range(x.shape[0]):
            for feature in range(x.shape[1]):
                value = x[row, feature]
                if not isnan(value):
                    for state in range(means.shape[1]):
                        weight, residual = posteriors[row, state], value - means[feature, state]
                        moments[0, feature, state] += weight
                        moments[1, feature, state] += weight * residual
                        moments[2, feature, state] += weight * residual * residual
    return result


cdef inline double compute_dot_product(const double* first, const double* second, Py_ssize_t size) noexcept nogil:
    """Four independent sums hide the latency of addition."""
    cdef double sums[4]
    cdef Py_ssize_t i, lane
    sums[0] = sums[1] = sums[2] = sums[3] = 0
    for i in range(size >> 2):
        for lane in range(4):
            sums[lane] += first[4 * i + lane] * second[4 * i + lane]
    for i in range(size & ~3, size):
        sums[0] += first[i] * second[i]
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


cdef inline bint factorize_precision(
    const double* precision, Py_ssize_t d, const Py_ssize_t* missing, Py_ssize_t count, double* lower
) noexcept nogil:
    """Write the Cholesky factor of the missing features' block of `precision`. Return False if a pivot cancels."""
    cdef Py_ssize_t i, j
    cdef const double* row
    cdef double pivot
    for i in range(count):
        row = precision + missing[i] * d
        for j in range(i):
            lower[i * d + j] = row[missing[j]] - compute_dot_product(lower + i * d, lower + j * d, j)
            lower[i * d + j] /= lower[j * d + j]
        pivot = row[missing[i]] - compute_dot_product(lower + i * d, lower + i * d, i)
        if not pivot > MIN_PIVOT_RATIO * row[missing[i]]:
            return False
        lower[i * d + i] = sqrt(pivot)
    return True


cdef void factorize_columns(
    const double* columns, Py_ssize_t d, const Py_ssize_t* missing, Py_ssize_t count, double* basis, double* lower
) noexcept nogil:
    """Write the same factor by Gram-Schmidt on the whitening matrix, which does not square its condition number."""
    cdef Py_ssize_t i, j, feature
    cdef double* vector
    cdef double coefficient
    for i in range(count):
        vector = basis + i * d
        memcpy(vector, columns + missing[i] * d, d * sizeof(double))
        for j in range(i):
            lower[i * d + j] = compute_dot_product(vector, basis + j * d, d) / lower[j * d + j]
            coefficient = lower[i * d + j] / lower[j * d + j]
            for feature in range(d):
                vector[feature] -= coefficient * basis[j * d + feature]
        lower[i * d + i] = sqrt(compute_dot_product(vector, vector, d))


cdef inline void solve_in_place(const double* lower, Py_ssize_t d, Py_ssize_t count, double* vector) noexcept nogil:
    """Replace `vector` by (lower lower^T)^-1 vector."""
    cdef Py_ssize_t i, j
    for i in range(count):
        vector[i] = (vector[i] - compute_dot_product(lower + i * d, vector, i)) / lower[i * d + i]
    for i in range(count - 1, -1, -1):
        vector[i] /= lower[i * d + i]
        for j in range(i):
            vector[j] -= lower[i * d + j] * vector[i]


def impute_residuals(
    const double[:, ::1] x,
    const Py_ssize_t[::1] order,
    const double[::1] mean,
    const double[:, ::1] columns,
    const double[:, ::1] precision,
    const double[:] weights,
):
    """Condition the density c exp(-|W (x - mean)|^2) on each row's observed features.

    `columns` is W^T, `precision` is W^T W, and `order` makes rows with the same missing features adjacent. Returns
    x - mean with conditional means for the missing values; the (n,) terms that turn the log densities of those rows
    into marginal ones; and the sum of the conditional covariances times `weights`, or zeros if that is None.
    """
    cdef Py_ssize_t n = x.shape[0], d = x.shape[1], position, row, feature, i, j, count, previous_count = -1
    results = np.empty((n, d)), np.empty(n), np.zeros((d, d))
    cdef double[:, ::1] residuals = results[0], covariance = results[2]
    cdef double[::1] log_corrections = results[1], solution = np.empty(d)
    cdef double[:, ::1] basis = np.empty((d, d)), lower = np.empty((d, d))
    cdef double[:, ::1] conditional_covariance = np.empty((d, d))
    cdef Py_ssize_t[::1] missing = np.zeros(d, np.intp), previous_missing = np.zeros(d, np.intp)
    cdef const double* values
    cdef double* residual
    cdef double log_integral = 0
    cdef bint is_new_pattern, has_weights = weights is not None
    with nogil:
        for position in range(n):
            row, count = order[position], 0
            values, residual = &x[row, 0], &residuals[row, 0]
            for feature in range(d):
                residual[feature] = values[feature] - mean[feature]
                missing[count] = feature  # overwritten unless it is missing: a branch would be unpredictable
                count += values[feature] != values[feature]
            is_new_pattern = count != previous_count
            for i in range(count):
                residual[missing[i]] = 0
                is_new_pattern |= missing[i] != previous_missing[i]
                previous_missing[i] = missing[i]
            if is_new_pattern:
                previous_count, log_integral = count, 0
                if not factorize_precision(&precision[0, 0], d, &missing[0], count, &lower[0, 0]):
                    factorize_columns(&columns[0, 0], d, &missing[0], count, &basis[0, 0], &lower[0, 0])
                for i in range(count):
                    log_integral += log(sqrt(M_PI) / lower[i, i])
                for i in range(count if has_weights else 0):
                    for j in range(count):
                        conditional_covariance[i, j] = 0.5 if i == j else 0  # W^T W is half the inverse covariance
                    solve_in_place(&lower[0, 0], d, count, &conditional_covariance[i, 0])
            log_corrections[row] = log_integral
            for i in range(count):
                solution[i] = -compute_dot_product(&precision[missing[i], 0], residual, d)
            solve_in_place(&lower[0, 0], d, count, &solution[0])
            for i in range(count):
                residual[missing[i]] = solution[i]
                for j in range(count if has_weights else 0):
                    covariance[missing[i], missing[j]] += weights[row] * conditional_covariance[i, j]
    return results
