"""Our network and the plain model beside it, and each one's loss and gradients."""

import copy

import torch
import torch.nn.functional as F

import tiny
from tunewell.hardware.choices import Choices
from tunewell.hardware.products import BackEnds, _onednn_works
from tunewell.models import assembly, loading
from tunewell.models.batch import Batch
from tunewell.models.libraries import quiet_libraries

HAS_ONEDNN = _onednn_works(torch.ones(32, 32), torch.ones(32, 32))
BACK_ENDS = BackEnds(*["onednn"] * 4) if HAS_ONEDNN else BackEnds()


def build(folder, task, lora=False, *, precision="fp32", recompute=False, dropout=0.0, rows=None):
    """Our network, an untouched copy of its model, and the prepared job."""
    rows = rows or (tiny.labelled(9) if task == "classify" else tiny.exchanges(7))
    ready = tiny.prepared(folder, rows, *["lora.rank=4"] * lora)
    ready.job.train.dropout = dropout
    plain = []

    def load(dtype):
        made = loading.for_training(ready.blueprint, dtype, job=ready.job, targets=ready.targets)
        torch.manual_seed(1)
        for name, weight in made.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.1)
        plain.append(copy.deepcopy(made))
        return made

    choices = Choices("cpu", 1, precision, 1024, recompute, BACK_ENDS)
    with quiet_libraries():
        network, _ = assembly.assemble(
            ready.blueprint, load, choices, ready.task.probe, tiny.examples(ready),
            training=True, lora=ready.job.lora,
        )  # fmt: skip
    plain[0].set_attn_implementation("eager")
    return network.train(), plain[0], ready


def gradients(model):
    found = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def ours(network, ready, groups=None, upstream=1.0):
    total = 0.0
    for examples in groups or [tiny.examples(ready)]:
        loss = network(ready.task.loss, Batch(examples, key=(0, 1)))
        (loss * upstream).backward()
        total += loss.item()
    return total, gradients(network.model)


def theirs(plain, ready, upstream=1.0):
    total = 0.0
    for example in tiny.examples(ready):
        ids, marks = (torch.tensor(a.tolist())[None] for a in (example.tokens, example.marks))
        if ready.job.task == "classify":
            types = {"token_type_ids": marks} if plain.config.model_type == "bert" else {}
            loss = F.cross_entropy(
                plain(input_ids=ids, **types).logits, torch.tensor([example.label])
            )
        else:
            loss = plain(input_ids=ids, labels=ids.where(marks.bool(), -100)).loss * marks.sum()
        (loss * upstream).backward()
        total += loss.item()
    return total, gradients(plain)
