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

# INTERIM
from tunewell.models.heads.registry import HEADS, task_type_of  # noqa
from tunewell.models.heads.registry import of_task_type as _of
from tunewell.models.loading.sentence_files import has_sentence_modules as has_sentence_layout  # noqa

AUTO_CLASSES = {t: h.auto_class_name_for(t) for h in HEADS for t in h.task_types}
auto_class = lambda kind, config, whole: _of(kind).auto_class(whole, config, kind)  # noqa
fits_whole_model = lambda source, config: source  # noqa
is_saved_with = lambda head, spec, labels: head.can_score_untuned(spec, labels)  # noqa
