from libc.stdint cimport int32_t


cdef extern from "simd.h" nogil:
    enum: LANES "KBEST_LANES"

    ctypedef struct vec:
        pass

    vec vload(const double* source)
    void vstore(double* target, vec v)
    vec vsplat(double x)
    vec vadd(vec a, vec b)
    vec vsub(vec a, vec b)
    vec vmul(vec a, vec b)
    vec vdiv(vec a, vec b)
    vec vmax(vec a, vec b)
    vec vmin(vec a, vec b)
    vec vfma(vec a, vec b, vec c)
    double vsum(vec v)
    double vreduce_max(vec v)
    vec vgather(const double* source, const int32_t* indices)
    vec vgather_rows(const double** rows, Py_ssize_t index)
    vec vpermute_window(const double* source, const int32_t* pattern)
    vec vselect_above(vec v, vec x, vec limit)
    unsigned vequal(vec a, vec b)
    vec vscale(vec v, vec k)
    vec vload_partial(const double* source, Py_ssize_t count)
    void vstore_partial(double* target, vec v, Py_ssize_t count)
    vec vbroadcast_lane(vec v, int lane)
    vec vslide(vec a, vec b, int k)
    void vtranspose(vec* vectors)
    int find_first_equal(const double* values, Py_ssize_t size, double target)
    unsigned begin_underflow_check()
    bint end_underflow_check(unsigned saved)
    void prefetch(const void* address)
