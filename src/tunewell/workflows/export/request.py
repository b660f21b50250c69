"""Checks the arguments of `export`, runs it, and keeps the files unless verifying them fails."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunewell.console import say, short_path, warn
from tunewell.errors import Failed, Refused, nearest, quoted, require_extra
from tunewell.files import write_json
from tunewell.inference.request import open_request
from tunewell.workflows.export import destination

K_QUANTS = (
    "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q4_0", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k",
)  # fmt: skip
QUANTIZATIONS = {"onnx": ("fp32", "int8"), "gguf": ("f16", "q8_0", *K_QUANTS)}
LIBRARIES = {"onnx": ("onnx", "onnxruntime", "onnxscript"), "gguf": ("gguf",)}


def export(
    run: str, overrides: Sequence[str], kind: str, to: Path, quantize: str | None, output: Path
) -> dict[str, Any]:
    """Export a model in the format `kind` to the folder `to`, and return its check's result."""
    if kind not in QUANTIZATIONS:
        raise Refused(f"--format can't be {quoted(kind)}. Give onnx or gguf.")
    known = QUANTIZATIONS[kind]
    quantize = (quantize or known[0]).lower()
    if quantize not in known:
        raise Refused(
            f"--quantize can't be {quoted(quantize)} for {kind}.{nearest(quantize, known)} Give "
            f"one of {', '.join(known)}."
        )
    for library in LIBRARIES[kind]:
        require_extra(kind, f"--format {kind}", library)
    to = to.resolve()
    destination.require_free(to)
    request = open_request(run, overrides, output, "export")
    is_qlora = bool(request.job.lora and request.job.lora.quantize)
    request.job.lora = None
    request.job.compute.device = "cpu"
    request.job.compute.precision = "fp32"

    from tunewell.inference.predictor import Predictor
    from tunewell.models.loading.libraries import quiet_libraries
    from tunewell.models.quantized import is_stored_in_4_bits

    # Import only this format's exporter, since each needs its own optional libraries.
    exporter = importlib.import_module(f"tunewell.workflows.export.to_{kind}")

    predictor = Predictor(request, claims_process=True)
    if is_qlora and not is_stored_in_4_bits(predictor.spec):
        warn(
            "The adapter was trained on a base in 4 bits. It is added to, and checked on, "
            "the whole base."
        )
    with quiet_libraries(), destination.draft_of(to) as folder:
        try:
            check = exporter.export(folder, predictor, quantize)
        except Failed as error:
            raise Failed(f"{error} Nothing was kept.") from None
        sizes = {file.name: file.stat().st_size for file in sorted(folder.iterdir())}
        result = {"format": kind, "quantize": quantize, **check, "bytes": sum(sizes.values())}
        write_json(folder / destination.RECORD, {"version": 1, **result, "files": list(sizes)})
    say(f"Wrote {short_path(to)}")
    return result | {"path": str(to)}
