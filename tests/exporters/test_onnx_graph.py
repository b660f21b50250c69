"""The module that is exported to ONNX computes what the network does. This needs no ONNX."""

import numpy as np
import pytest
import torch

import tiny
from tunewell.exporters import onnx
from tunewell.hardware.cpu.matmul import Backends
from tunewell.models.batch import Batch
from tunewell.models.loading import model_loading
from tunewell.models.loading.libraries import quiet_libraries
from tunewell.models.network import Network


@pytest.mark.parametrize("rows", [tiny.labelled, tiny.pairs, tiny.tagged])
def test_the_graph_gives_the_networks_outputs_from_padded_inputs(model, rows):
    ready = tiny.prepared(model("bert"), rows(8))
    spec = ready.spec
    with quiet_libraries():
        core = model_loading.for_training(
            spec, torch.float32, job=ready.job, targets=ready.task.targets
        ).eval()
    batch = Batch(Batch(tiny.examples(ready)).segments)
    names = onnx._input_names(spec)
    inputs = [onnx._padded(batch.examples, name, spec.tokenizer.pad_token_id) for name in names]
    with torch.no_grad():
        expected = Network(core, spec, Backends()).eval()(Network.outputs, batch)
        actual = onnx._Graph(core, spec, names)([torch.from_numpy(each) for each in inputs])
    if actual.ndim == 3:  # [segments, longest, tags], where the padding's logits mean nothing
        actual = actual * batch.attention_mask[..., None]
    assert len(set(batch.lengths)) > 1
    np.testing.assert_allclose(actual, expected, atol=1e-5)
