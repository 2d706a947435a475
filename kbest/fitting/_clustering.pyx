"""The loops of k-means and of the noise scale. On a small sample, each is many times faster than its NumPy form."""

from libc.math cimport INFINITY, sqrt
from libc.string cimport memset

include "../_engine/support/arrays.pxi"

cdef double NOISE_QUANTILE = 0.1
cdef double NORMAL_DIFFERENCE_QUANTILE = 0.178  # that quantile of |a - b| for standard normal a and b
cdef double MIN_RELATIVE_SCALE = 1e-13  # smaller differences are floating-point error
cdef double MIN_SCALE = 1e-140  # below it variances underflow, so the feature is treated as zero


def measure_features(values, observed_counts=None):
    """Return the noise scale, the quantization variance and the median of each column of the (n, d) `values`.

    The scale estimates the standard deviation within the low-variance states. It is a low quantile of the differences
    between neighbours, which is robust to outliers and to distant states. A constant feature's scale is its magnitude.

    The quantization variance is (smallest gap between values)² / 12, or 0 unless values repeat. Only
    `observed_counts`, by default n, of a column's values are not copies that fill in missing ones.
    """
    cdef Py_ssize_t n = len(values), d = values.shape[1], feature, t, zero_count, level_count
    cdef const double* rows
    cdef double* column
    cdef double* differences
    cdef double* out[3]
    cdef double mean, squares, min_gap, scale
    values = read_floats(values, n * d, &rows)
    column_array, difference_array = create_floats(n, &column), create_floats(n, &differences)
    results = create_floats(d, out), create_floats(d, out + 1), create_floats(d, out + 2)
    for feature in range(d):
        mean, squares, min_gap, zero_count, level_count = 0, 0, INFINITY, 0, 1
        for t in range(n):
            column[t] = rows[t * d + feature]
            differences[t] = abs(column[t] - column[t - 1]) if t else 0
            zero_count += differences[t] == 0
            mean += column[t]
        column_array.sort()
        difference_array.sort()
        mean /= n
        for t in range(n):
            squares += (column[t] - mean) * (column[t] - mean)
            if t and column[t] > column[t - 1]:
                level_count, min_gap = level_count + 1, min(min_gap, column[t] - column[t - 1])
        scale = abs(column[n // 2])
        if zero_count < n:
            t = zero_count + <Py_ssize_t>(NOISE_QUANTILE * (n - zero_count))
            scale = max(min(differences[t] / NORMAL_DIFFERENCE_QUANTILE, sqrt(squares / n)), MIN_RELATIVE_SCALE * scale)
        out[0][feature] = scale if scale > MIN_SCALE else 1
        t = n if observed_counts is None else observed_counts[feature]
        out[1][feature] = min_gap * min_gap / 12 if 2 <= level_count and 2 * level_count <= t else 0
        out[2][feature] = (column[(n - 1) // 2] + column[n // 2]) / 2
    return results


def seed_centroids(points, Py_ssize_t first, uniforms):
    """Return the indices of k of the (n, d) `points`, by greedy k-means++ (Arthur and Vassilvitskii 2007).

    `first` is the first index. `uniforms`, (k - 1, candidates), has a random number for each candidate for the others.
    """
    cdef Py_ssize_t n = len(points), d = points.shape[1], candidate_count = uniforms.shape[1], step, i, index
    cdef const double* cells
    cdef const double* uniform
    cdef double* distances  # from each point to its nearest centroid, squared
    points, uniforms = read_floats(points, n * d, &cells), read_floats(uniforms, uniforms.size, &uniform)
    scratch = create_floats(3 * n, &distances)  # no-cython-lint: it owns the three arrays
    cdef double* trial = distances + n
    cdef double* best = trial + n
    cdef double total, best_total, trial_total, cumulative
    for i in range(n):
        best[i] = INFINITY
    total = reduce_distances(cells, n, d, first, best, distances)
    indices = [first]
    for step in range(len(uniforms)):
        for i in range(candidate_count):
            index, cumulative = 0, distances[0]
            while index < n - 1 and cumulative < total * uniform[step * candidate_count + i]:
                index += 1
                cumulative += distances[index]
            trial_total = reduce_distances(cells, n, d, index, distances, trial)
            if not i or trial_total < best_total:
                first, best_total, best, trial = index, trial_total, trial, best
        total, distances, best = best_total, best, distances
        indices.append(first)
    return indices


cdef double reduce_distances(
    const double* points, Py_ssize_t n, Py_ssize_t d, Py_ssize_t index, const double* bounds, double* out
) noexcept:
    """Write the minima of `bounds` and the squared distances to point `index`, and return their sum."""
    cdef const double* centroid = points + index * d
    cdef double total = 0, distance
    cdef Py_ssize_t row, i
    for row in range(n):
        distance = 0
        for i in range(d):
            distance += (points[row * d + i] - centroid[i]) * (points[row * d + i] - centroid[i])
        out[row] = min(bounds[row], distance)
        total += out[row]
    return total


def run_lloyd(points, centroids, Py_ssize_t max_iterations):
    """Return the cluster of each of the (n, d) `points`. It overwrites the contiguous float64 (k, d) `centroids`."""
    cdef Py_ssize_t n = len(points), d = points.shape[1], k = len(centroids), _
    cdef const double* cells
    cdef double* products
    cdef double* sums
    points, clusters = read_floats(points, n * d, &cells), np.full(n, -1, np.intp)
    product_array, transposed = create_floats((n, k), &products), centroids.T
    scratch = create_floats(k * (d + 2), &sums)  # no-cython-lint: it owns `sums`
    cdef double* means = <double*>get_data_pointer(centroids)
    cdef Py_ssize_t* assignments = <Py_ssize_t*>get_data_pointer(clusters)
    for _ in range(max_iterations):
        points.dot(transposed, product_array)
        if not update_clusters(cells, products, n, d, k, means, assignments, sums):
            break
    return clusters


cdef bint update_clusters(
    const double* points, const double* products, Py_ssize_t n, Py_ssize_t d, Py_ssize_t k, double* centroids,
    Py_ssize_t* clusters, double* sums,
) noexcept:
    """Assign each point to its nearest centroid, and move the centroids to their clusters' means.

    `products` is `points @ centroids.T`, and `sums` is k (d + 2) of scratch. Return whether any assignment changed.
    """
    cdef Py_ssize_t row, cluster, nearest, i
    cdef double* half_norms = sums + k * d
    cdef double* sizes = half_norms + k
    cdef double distance, min_distance
    cdef bint is_changed = False
    memset(sums, 0, k * (d + 2) * sizeof(double))
    for cluster in range(k):
        for i in range(cluster * d, (cluster + 1) * d):
            half_norms[cluster] += centroids[i] * centroids[i] / 2
    for row in range(n):
        nearest, min_distance = 0, INFINITY
        for cluster in range(k):
            distance = half_norms[cluster] - products[row * k + cluster]
            if distance < min_distance:
                nearest, min_distance = cluster, distance
        is_changed |= clusters[row] != nearest
        clusters[row] = nearest
        sizes[nearest] += 1
        for i in range(d):
            sums[nearest * d + i] += points[row * d + i]
    for cluster in range(k):
        for i in range(cluster * d, (cluster + 1) * d if sizes[cluster] else 0):
            centroids[i] = sums[i] / sizes[cluster]
    return is_changed
