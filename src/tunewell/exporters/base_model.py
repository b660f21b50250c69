"""Finds out how plain transformers must load an adapter's base to compute as `predict` does."""

from dataclasses import dataclass

from tunewell.errors import Refused
from tunewell.job.schema import Job
from tunewell.models import quantized
from tunewell.models.heads import Head
from tunewell.models.loading.libraries import quiet_libraries
from tunewell.models.loading.source import locate
from tunewell.models.spec import ModelSpec
from tunewell.models.weights.stored import Stored

_DEQUANTIZING = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}


@dataclass(frozen=True)
class BaseModel:
    """What a model card's code has to know about an adapter's base.

    Attributes:
        method: How its files are quantized.
        has_wrappers: Whether a wrapper such as `torch.compile` has renamed its weights, so that
            transformers finds none.
        quantization: The class and the arguments of the `quantization_config` to load it with.
    """

    method: str = "none"
    has_wrappers: bool = False
    quantization: tuple[str, list[str]] | None = None

    def casts(self) -> list[str]:
        """Return the model card's lines of code that cast a quantized `model` to float32.

        A quantized checkpoint doesn't follow the `dtype` argument. Any other needs no lines.
        """
        if self.method == "none":
            return []
        lines = [
            "for weight in model.parameters():  # a quantized checkpoint loads in 16 bits",
            '    if not hasattr(weight, "quant_state"):',
            "        weight.data = weight.data.float()",
        ]
        if self.method == "bnb-4bit":
            lines += [
                "for layer in model.modules():",
                '    if hasattr(layer, "compute_type_is_set"):',
                "        layer.compute_dtype = layer.weight.quant_state.dtype = torch.float32",
            ]
        return lines


def of_job(job: Job, head: Head) -> BaseModel:
    """Describe the job's base model from its files' headers.

    A model that can't be found or read is described as an ordinary, unquantized one.
    """
    try:
        with quiet_libraries():
            root = locate(job.model, job.revision).root
            model = ModelSpec(root, head, job.trust_remote_code).meta_model
            files = Stored(root.folder, model, root.name).files
    except (Refused, OSError):  # Such an error must not keep the trained model from being saved.
        return BaseModel()
    method = files.quantization.method
    quantization = None
    if method in _DEQUANTIZING:
        quantization = _DEQUANTIZING[method], ["dequantize=True"]
    elif method == "none" and job.lora and job.lora.quantize:
        settings = {"load_in_4bit": True, **quantized.NF4}
        settings["llm_int8_skip_modules"] = quantized.outside_blocks(model)
        quantization = "BitsAndBytesConfig", [f"{key}={value!r}" for key, value in settings.items()]
    return BaseModel(method, files.has_wrappers, quantization)
