"""Our network and the plain model beside it, and each one's loss and gradients."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import tiny
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.hardware.cpu import matmul
from tunewell.hardware.cpu.matmul import Backends, _onednn_works
from tunewell.models.batch import Batch
from tunewell.models.loading import assembly, model_loading
from tunewell.models.loading.libraries import quiet_libraries
from tunewell.tasks.base import split_loss

HAS_ONEDNN = _onednn_works(torch.ones(256, 256), torch.ones(256, 256))
BACK_ENDS = Backends(*["onednn"] * 4) if HAS_ONEDNN else Backends()


def build(
    folder, task, lora=False, *keys, precision="fp32", recompute=False, dropout=0.0, rows=None, device="cpu"
):  # fmt: skip
    """Our network, an untouched copy of its model, and the prepared job."""
    rows = rows or (tiny.labelled(9) if task == "classify" else tiny.exchanges(7))
    ready = tiny.prepared(folder, rows, *["lora.rank=4"] * lora, *keys)
    ready.job.train.dropout = dropout
    plain = []

    def load(dtype):
        made = model_loading.for_training(
            ready.spec, dtype, job=ready.job, targets=ready.task.targets, device=device
        )
        torch.manual_seed(1)
        for name, weight in made.named_parameters():
            if "lora_B" in name:
                weight.data.copy_(torch.randn(weight.shape) * 0.1)
        plain.append(copy.deepcopy(made))
        return made

    # A tiny model's products would otherwise all go to BLAS. conftest.py ends the patch.
    mock.patch.object(matmul, "SMALLEST_PRODUCT", 0).start()
    backends = BACK_ENDS if device == "cpu" else Backends()
    compute_plan = ComputePlan(
        device, 1, precision, 1024, recompute, backends, reasons={"precision": ""}
    )
    with quiet_libraries():
        network, _ = assembly.assemble(
            ready.spec, load, compute_plan, ready.task.head.probe_for(ready.task.job), tiny.examples(ready),
            training=True, lora=ready.job.lora,
        )  # fmt: skip
    plain[0].set_attn_implementation("eager")
    return network.train(), plain[0], ready


def gradients(model):
    found = {n: p.grad.cpu() for n, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def autocast(device, dtype):
    return torch.autocast(device, dtype) if dtype != torch.float32 else nullcontext()


def ours(network, ready, groups=None, upstream=1.0, dtype=torch.float32):
    total = 0.0
    for examples in groups or [tiny.examples(ready)]:
        with autocast(network.device, dtype):
            loss, _ = split_loss(network(ready.task.loss, Batch(examples, network.device, (0, 1))))
        (loss * upstream).backward()
        total += loss.item()
    return total, gradients(network.model)


def theirs(plain, ready, upstream=1.0, dtype=torch.float32):
    total, device = 0.0, plain.device
    smoothing = ready.job.train.label_smoothing or 0.0
    for example in tiny.examples(ready):
        arrays = example.tokens, example.fields[ready.task.head.token_field]
        ids, marks = (torch.tensor(a.tolist(), device=device)[None] for a in arrays)
        with autocast(device.type, dtype):
            if ready.job.task == "classify":
                types = {"token_type_ids": marks} if plain.config.model_type == "bert" else {}
                label = torch.tensor([example.label], device=device)
                logits = plain(input_ids=ids, **types).logits
                loss = F.cross_entropy(logits, label, label_smoothing=smoothing)
            else:
                loss = token_loss(plain, ids, marks, smoothing)
        (loss * upstream).backward()
        total += loss.item()
    return total, gradients(plain)


def token_loss(plain, ids, loss_mask, smoothing):
    labels = ids.where(loss_mask.bool(), -100)
    if plain.config.is_encoder_decoder:
        ids, labels = ids[loss_mask == 0][None], ids[loss_mask == 1][None]
    has_router_loss = getattr(plain.config, "router_aux_loss_coef", 0)
    router = {"output_router_logits": True} if has_router_loss else {}
    output = plain(input_ids=ids, labels=labels, **router)
    if not smoothing:
        return output.loss * loss_mask.sum()
    logits, labels = output.logits[0].float(), labels[0]
    if not plain.config.is_encoder_decoder:
        logits, labels = logits[:-1], labels[1:]
    return F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)


def assert_same(got, expected, tolerance=1e-5):
    assert got[0] == pytest.approx(expected[0], rel=tolerance)
    assert tiny.relative_error(got[1], expected[1]) < tolerance


def plain_attention(q, k, v, lengths, causal, scale, window=None, softcap=None):
    """[tokens, heads, width], an example at a time. `q` may hold each one's first token alone."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    mixed, queries = [], q.split(lengths if len(q) == len(k) else 1)
    for own_q, own_k, own_v in zip(queries, k.split(lengths), v.split(lengths), strict=True):
        scores = torch.einsum("qhw,khw->hqk", own_q, own_k) * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        behind = torch.arange(len(own_q))[:, None] - torch.arange(len(own_k))
        hidden = (behind.abs() >= (window or len(own_k))) | (causal & (behind < 0))
        probs = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        mixed.append(torch.einsum("hqk,khw->qhw", probs, own_v))
    return torch.cat(mixed)
