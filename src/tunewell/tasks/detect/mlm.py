"""Finds the column of texts for masked language modelling."""

from tunewell.data import columns
from tunewell.data.columns import Header, Roles
from tunewell.tasks.detect.base import ColumnDetector


class MlmDetector(ColumnDetector):
    """Finds the one column of texts, if the job asks for `mlm`."""

    def guess_roles(self, header: Header) -> Roles:
        if not header.task_is_given:
            return {}  # Unless the job says otherwise, plain texts train a causal language model.
        if header.given:
            return header.given
        texts = [name for name in header.free if name.split("_")[-1] in columns.TEXTS]
        text = header.first(["text"]) or header.only(texts) or header.only(header.free)
        return columns.without_empty({"text": text})

    def can_split(self, roles: Roles) -> bool:
        return True
