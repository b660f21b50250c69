"""Exports a model to a folder that needs only onnxruntime and tokenizers, and runs that folder."""

import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, normalizers
from torch import Tensor, nn

from tunewell.data.examples import Example
from tunewell.data.steps import micro_batches
from tunewell.errors import Refused
from tunewell.models import adapters
from tunewell.models.loading import model_loading
from tunewell.models.media.processors import copy_processor_files
from tunewell.models.spec import ModelSpec

FILE = "model.onnx"
TOKENS_AT_ONCE = 2048
FILES_AT_ONCE = 8  # such as images
MAX_BYTES = 2**31 - 2**24  # Beyond protobuf's limit, the weights go into a second file.


class _Graph(nn.Module):
    """The model with its head's pooling, as a function of padded inputs that torch can export."""

    def __init__(self, model: Any, spec: ModelSpec, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.pooling = spec.head.build_pooling(spec)
        self._head = spec.head
        self._names = names

    def forward(self, inputs: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
        named = dict(zip(self._names, inputs, strict=True))
        output = self._head.onnx_forward(self.model, self.pooling, named)
        return output.unbind(-1) if len(self._head.onnx_outputs) > 1 else output


def write(folder: Path, spec: ModelSpec, max_length: int) -> None:
    """Export the model in fp32, with any adapter merged, and save its config and preprocessing."""
    if spec.tokenizer is not None and not spec.tokenizer.is_fast:
        raise Refused(
            f"{spec.source.name} has a tokenizer that only transformers can run. "
            "Use `tunewell serve`."
        )
    model = model_loading.for_inference(spec, torch.float32)
    model = adapters.merge(model) if spec.source.base else model
    model.set_attn_implementation("eager")  # Every ONNX opset has the operators for this.
    model.config.use_cache = False
    sizes = {0: "batch_size"}
    if spec.media and spec.head.media:
        inputs = spec.media.inputs([spec.media.stand_in] * 3)
    else:
        inputs = _example_tokens(spec)
        sizes[1] = "sequence_length"
    names = list(inputs)
    with spec.refusing("exported to ONNX", "Use `tunewell serve`, or transformers"), _quietly():
        program = torch.onnx.export(
            _Graph(model, spec, names).eval().requires_grad_(False),
            (list(inputs.values()),),
            input_names=names,
            output_names=list(spec.head.onnx_outputs),
            dynamic_shapes=([sizes] * len(names),),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # These hold stack traces, with this machine's paths.
    program.save(folder / FILE, external_data=4 * spec.size.weights > MAX_BYTES)
    model.config.name_or_path = ""
    model.config.save_pretrained(folder)
    spec.head.write_onnx_settings(folder, spec)
    if spec.tokenizer is not None:
        _write_tokenizer(folder, spec, max_length)
    elif spec.media:
        copy_processor_files(spec.source, folder)
        spec.media.save(folder)


def _example_tokens(spec: ModelSpec) -> dict[str, Tensor]:
    """Build the small padded batch on which the model is traced."""
    inputs = {name: torch.ones(3, 7, dtype=torch.long) for name in _input_names(spec)}
    inputs["input_ids"] += 4
    inputs["attention_mask"][0, -2:] = 0
    if "token_type_ids" in inputs:
        inputs["token_type_ids"].zero_()
    return inputs


def _input_names(spec: ModelSpec) -> list[str]:
    """List the ONNX model's inputs, in their order."""
    names = ["input_ids", "attention_mask"]
    has_types = getattr(spec.config, "type_vocab_size", 0)
    if has_types and "token_type_ids" in spec.tokenizer.model_input_names:
        names.append("token_type_ids")
    return names + spec.head.onnx_inputs(spec)


def _write_tokenizer(folder: Path, spec: ModelSpec, max_length: int) -> None:
    """Save the tokenizer so that `tokenizer.json` truncates and pads by itself."""
    tokenizer = spec.tokenizer
    tokenizer.save_pretrained(folder)
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.enable_truncation(max_length, direction=tokenizer.truncation_side)
    backend.enable_padding(pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token)
    if spec.head.lowers_case(spec):
        steps = [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
        backend.normalizer = normalizers.Sequence(steps)
    backend.save(str(folder / "tokenizer.json"))


def quantize(folder: Path) -> None:
    """Replace the exported model by one with int8 weights and dynamically quantized activations."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    whole = folder / "fp32"
    whole.mkdir()
    for file in folder.glob(f"{FILE}*"):
        file.rename(whole / file.name)
    is_large = len(list(whole.iterdir())) > 1
    model = onnx.load(whole / FILE)
    del model.graph.value_info[:]  # the quantizer transposes some weights, and leaves these stale
    with _quietly():
        quantize_dynamic(
            model,
            folder / FILE,
            per_channel=True,
            reduce_range=True,  # with all 8 bits, sums saturate on x86 CPUs that lack VNNI
            use_external_data_format=is_large,
        )
    shutil.rmtree(whole)


def run(folder: Path, examples: list[Example], spec: ModelSpec) -> np.ndarray:
    """Run the exported model on batches of several shapes, and return a row for each example."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(folder / FILE, providers=["CPUExecutionProvider"])
    if spec.media and spec.head.media:
        outputs = []
        for start in range(0, len(examples), FILES_AT_ONCE):
            inputs = spec.media.inputs(examples[start : start + FILES_AT_ONCE])
            outputs.append(_run(session, {name: x.numpy() for name, x in inputs.items()}))
        return np.concatenate(outputs)
    names = [each.name for each in session.get_inputs()]
    lengths = np.array([len(example) for example in examples])
    rows = {}
    # The last example runs alone, so that a batch of one is checked too.
    *others, last = micro_batches(lengths, TOKENS_AT_ONCE, padded=True)
    for positions in filter(len, [*others, last[:-1], last[-1:]]):
        batch = [examples[position] for position in positions]
        padded = {name: _padded(batch, name, spec.tokenizer.pad_token_id) for name in names}
        for position, output in zip(positions.tolist(), _run(session, padded), strict=True):
            if output.ndim == 2:  # The shape is [tokens, logits]. Padding's logits become zeros.
                length = lengths[position]
                output = np.pad(output[:length], [(0, lengths.max() - length), (0, 0)])
            rows[position] = output
    return np.stack([rows[position] for position in range(len(examples))])


def _padded(examples: list[Example], name: str, pad_id: int) -> np.ndarray:
    """Build the ONNX input `name` for a batch, padded to the shape [examples, longest]."""
    filler = pad_id if name == "input_ids" else 0
    padded = np.full((len(examples), max(map(len, examples))), filler)
    for row, example in enumerate(examples):
        values = {"input_ids": example.tokens, "attention_mask": 1} | example.fields
        padded[row, : len(example)] = values.get(name, 0)
    return padded


def _run(session: Any, inputs: dict[str, np.ndarray]) -> np.ndarray:
    """Run one batch in onnxruntime. If there are several outputs, stack them on the last axis."""
    outputs = session.run(None, inputs)
    return np.stack(outputs, -1) if len(outputs) > 1 else outputs[0]


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the warnings and the logs of the exporting libraries for the length of the block."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(earlier)
