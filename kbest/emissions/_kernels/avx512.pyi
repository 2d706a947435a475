from kbest.emissions._kernels.baseline import *  # noqa: F403
