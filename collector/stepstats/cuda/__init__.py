"""GPU times from CUPTI or from CUDA events, and CuPy's memory pools.

Nothing here initialises CUDA: doing so would break a later fork, and pin CUDA_VISIBLE_DEVICES.
"""
