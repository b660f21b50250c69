"""The heads that a model can train with. Each is one class, in a file of its own.

Tasks share heads. Loading, LoRA, the fast paths, the exporters and the server call a head's
methods, and never ask which head it is. Importing this package doesn't import torch.
"""

from tunewell.models.heads.base import Head
from tunewell.models.heads.causal_lm import LANGUAGE_MODEL
from tunewell.models.heads.embedding import EMBEDDER
from tunewell.models.heads.image_classification import IMAGE_CLASSIFIER
from tunewell.models.heads.masked_lm import MASKED_LM
from tunewell.models.heads.sequence_classification import CLASSIFIER
from tunewell.models.heads.token_classification import TAGGER

__all__ = [
    "CLASSIFIER",
    "EMBEDDER",
    "IMAGE_CLASSIFIER",
    "LANGUAGE_MODEL",
    "MASKED_LM",
    "TAGGER",
    "Head",
]
