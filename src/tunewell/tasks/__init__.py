"""A task turns rows into examples, and a batch into a summed loss. It knows nothing of workers.

Each task is one file, on `base.Task`. These files import torch only inside their methods, so that
a job with the wrong columns or keys is refused at once.
"""
