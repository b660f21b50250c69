"""The base class of heads whose last layer has one output for each of the job's labels."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from tunewell.console import say, shell_word, warn
from tunewell.data.labels.label_names import rows_by_name
from tunewell.data.labels.targets import Targets
from tunewell.errors import Refused, listed, plural
from tunewell.models.heads.base import Head

if TYPE_CHECKING:
    from torch import nn

    from tunewell.models.heads.protocols import SpecView

MAX_LABELS_NAMED = 30  # in a message


class LabelledHead(Head):
    """A head with one output for each label. Labels that the model knows keep their weights."""

    def can_score_untuned(self, spec: SpecView, labels: list[str]) -> bool:
        """Return whether the files hold this head, trained for at least one of the `labels`."""
        if not self.is_named_in(spec.config):
            return False
        known = {str(name).casefold() for name in spec.config.id2label.values()}
        is_one_score = len(labels) == len(known) == 1
        return is_one_score or any(label.casefold() in known for label in labels)

    def set_up(self, model: Any, targets: Targets, new: set[str] | None, seed: int) -> None:
        """Size the last layer for the labels, and name them in the config."""
        import torch

        super().set_up(model, targets, new, seed)
        targets = or_one_score(targets)
        labels = targets.names
        is_trained = new is None or f"{_output_layer_names(model)[-1]}.weight" not in new
        old = label_names(model.config)
        if old == _unnamed(len(labels)):
            old = labels  # the head was saved without names, so its rows are taken in order
        elif targets.fitted_head is not None:
            is_trained = False  # The fitted head replaces all of the old one.
        kept = rows_by_name(labels, old) if is_trained else {}
        for name in _output_layer_names(model):
            with torch.no_grad():
                _resize(model.get_submodule(name), targets, kept, model.config, seed)
        if is_trained and (kept or targets.fitted_head is None):
            all_labels = plural(len(labels), "label")
            say(f"The model's head keeps its weights for {len(kept)} of the {all_labels}.")
            _warn_of_dropped_labels(old, kept, targets)
        for key in ("thresholds", "least_logit"):  # They suited the earlier weights.
            vars(model.config).pop(key, None)
        model.num_labels = len(labels)
        model.config.id2label = dict(enumerate(labels))
        model.config.label2id = {label: index for index, label in enumerate(labels)}

    def save_targets(self, model: Any, targets: Targets) -> None:
        """Divide the last layer by the fitted temperature, and note any thresholds."""
        super().save_targets(model, targets)
        if targets.temperature != 1:
            for weight in output_layer(model).parameters():
                weight.detach().div_(targets.temperature)
        if targets.thresholds:
            model.config.thresholds = dict(zip(targets.names, targets.thresholds, strict=True))
        if targets.least_logit is not None:
            model.config.least_logit = targets.least_logit


def or_one_score(targets: Targets) -> Targets:
    """Return `targets`, or the targets of a single regression score if they have no labels."""
    return Targets("number") if targets.kind == "none" else targets


def label_names(config: Any) -> list[str]:
    """Return the names that a config gives to the model's outputs, in their order."""
    return [str(config.id2label[index]) for index in range(config.num_labels)]


def output_layer(model: Any) -> nn.Module:
    """Return the linear layer that gives the labels' scores."""
    layer: nn.Module = model.get_submodule(_output_layer_names(model)[-1])
    return layer


def _output_layer_names(model: Any) -> list[str]:
    """Return the name of the linear layer that gives the labels' scores, in a list.

    Under an adapter PEFT keeps a frozen original of that layer, whose name then comes first.
    """
    from torch import nn

    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and module.out_features == model.config.num_labels
    ]
    if not names:
        raise Refused(
            f"model: {model.name_or_path} has no linear layer for its labels. Choose another."
        )
    original = names[-1].replace("modules_to_save.default", "original_module")
    return list(dict.fromkeys([original, names[-1]]))


def _resize(layer: Any, targets: Targets, kept: dict[int, int], config: Any, seed: int) -> None:
    """Give a linear layer one row for each label. `kept` maps new rows to trained ones."""
    import torch

    from tunewell.models.loading import new_weights

    count = len(targets.names)
    weight = layer.weight.new_empty(count, layer.in_features)
    new_weights.draw(weight, new_weights.std_of(config), seed, "head")
    priors = targets.priors or [0.0] * count
    if targets.fitted_head is not None:
        weight.copy_(torch.from_numpy(targets.fitted_head.head[:, :-1]))
        priors = targets.fitted_head.head[:, -1].tolist()
    weight[list(kept)] = layer.weight[list(kept.values())]
    layer.weight = torch.nn.Parameter(weight, layer.weight.requires_grad)
    if layer.bias is not None:
        bias = layer.bias.new_tensor(priors)
        bias[list(kept)] = layer.bias[list(kept.values())]
        layer.bias = torch.nn.Parameter(bias, layer.bias.requires_grad)
    layer.out_features = count


def _unnamed(count: int) -> list[str]:
    """Return the names that transformers gives to labels which were given none."""
    return [f"LABEL_{index}" for index in range(count)]


def _warn_of_dropped_labels(old: list[str], kept: dict[int, int], targets: Targets) -> None:
    """Name the labels of a trained head that the new one lacks. `kept` maps new rows to old."""
    kept_rows = set(kept.values())
    dropped = [name for row, name in enumerate(old) if row not in kept_rows]
    had_classes = old not in (["score"], _unnamed(len(old)))
    if not dropped or not had_classes or targets.kind == "number":
        return
    fix = "list them in data.labels, after the job's own"
    all_labels = [*targets.names, *dropped]
    if isinstance(targets.naming, list) and len(all_labels) <= MAX_LABELS_NAMED:
        fix = "add " + shell_word(f"data.labels={json.dumps(all_labels, ensure_ascii=False)}")
    warn(
        f"The new model drops {len(dropped):,} of the base model's {plural(len(old), 'label')}, "
        f"which this job lacks: {listed(dropped, MAX_LABELS_NAMED)}. To keep them, add training "
        f"rows for them. Without rows they fade in training, but stay in the head if you {fix}"
    )
