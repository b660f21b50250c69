"""A simulated CUDA device for the CPU build of torch. docs/gpu.md says what it can and can't show.

    PYTHONPATH=tests python -m simcuda [--gpu T4] [--count 2] [--interpret] -- ARGUMENTS

runs Python with those arguments, and every Python that it starts, on that device.
"""

import os

# The compute capability and the GiB of each card.
CARDS = {"H100": ((9, 0), 79), "A10": ((8, 6), 22), "T4": ((7, 5), 15)}


def is_active():
    return "SIMCUDA_LIBRARY" in os.environ
