from kbest.topology._kernels.baseline import *  # noqa: F403
