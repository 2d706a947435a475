# Limits of float64 that several algorithms share.

cdef enum:
    LOG_UNDERFLOW_GAP = 745  # nats; a smaller probability is 0 in float64
