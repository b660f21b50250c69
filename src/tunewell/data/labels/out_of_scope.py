"""Keeps the label of `data.out_of_scope` out of a classifier's classes, and checks it."""

from tunewell.data.labels import label_names
from tunewell.data.labels.label_cells import LabelCell
from tunewell.data.labels.label_names import Naming
from tunewell.data.labels.targets import Targets, is_label, spell, unwrap
from tunewell.errors import Refused, listed, nearest, quoted

KEY = "data.out_of_scope"


def take_out(
    label: str, texts: list[str], naming: Naming | None
) -> tuple[str, list[str], Naming | None]:
    """Remove the out-of-scope label from the distinct label `texts` and from any given classes.

    Returns:
        The label as the cells spell it, the other texts, and the other classes. Where cells hold
        numbers, that label is its number, since the other classes no longer say what it means.
    """
    if naming:
        others = [unwrap(text) for text in texts if not is_label(text, label)]
        naming = label_names.for_cells(naming, others)
        place = label_names.classes_of([label], naming)[0]
        if isinstance(place, int):
            name = label = label_names.names_of(naming)[place]
            if isinstance(naming, dict):
                if label_names.rows_by_name(others, list(map(str, naming.values()))):
                    label = str(naming[name])
                naming = {each: number for each, number in naming.items() if each != name}
            else:
                naming = [each for each in naming if each != name]
    return label, [text for text in texts if not is_label(text, label)], naming


def require_rows(targets: Targets, cells: list[LabelCell]) -> None:
    """Refuse an out-of-scope label that none of the data's label cells holds."""
    label = targets.out_of_scope
    if label is None:
        return
    texts = spell(cells, targets.naming)
    if not any(is_label(text, label) for text in texts):
        found = sorted(set(map(unwrap, texts)) - {""})
        raise Refused(
            f"{KEY}: no row has the label {quoted(label)}.{nearest(label, found)} The rows have "
            f"{listed(found, 8)}. Name one of those, or remove the key."
        )


def require_no_class(targets: Targets) -> None:
    """Refuse an out-of-scope label that a trained model could never be scored on."""
    label = targets.out_of_scope
    if label is None:
        return
    if targets.kind != "single":
        raise Refused(f"{KEY} is for a model that gives one label to a row. Remove the key.")
    if isinstance(label_names.classes_of([label], targets.naming)[0], int):
        raise Refused(
            f"{KEY}: the model has learned {quoted(label)} as one of its classes. Remove the key "
            "to score it as a class, or train a model with this key."
        )
