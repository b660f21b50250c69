"""QLoRA's frozen layers: NF4, through bitsandbytes."""

from typing import Any

import torch
import transformers

from tunewell.models.libraries import import_peft
from tunewell.models.spec import ModelSpec
from tunewell.models.weights import lazy


def options(spec: ModelSpec, dtype: torch.dtype, device: str) -> dict[str, Any]:
    """For `from_pretrained`. Only the repeated layers are quantized, since heads may train."""
    import_peft()  # before transformers imports bitsandbytes its own way
    layers = tuple(f"{name}." for name in lazy.layers_of(spec.meta_model))
    others = [
        name
        for name, module in spec.meta_model.named_modules()
        if isinstance(module, torch.nn.Linear) and not name.startswith(layers)
    ]
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=others,
    )
    place = torch.cuda.current_device() if device == "cuda" else device
    return {"quantization_config": config, "device_map": {"": place}}


def is_quantized(model: torch.nn.Module) -> bool:
    return any(hasattr(weight, "quant_state") for weight in model.parameters())


def convert(model: Any) -> None:
    """Quantizes a model in memory, as `options` has one loaded."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for layer in lazy.layers_of(model).values():
        for name, plain in list(layer.named_modules()):
            if type(plain) is torch.nn.Linear:
                packed = Linear4bit(plain.in_features, plain.out_features, quant_type="nf4")
                weight = Params4bit(plain.weight.data, quant_type="nf4", module=packed)
                packed.weight, packed.bias = weight.to("cpu"), plain.bias
                layer.set_submodule(name, packed)
    model.is_loaded_in_4bit = True  # by which PEFT knows
    keep_layout(model)


def keep_layout(model: torch.nn.Module) -> None:
    """On a CPU with bf16, an evaluation would repack the weights for a kernel that can't train."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def compute_in(model: Any, dtype: torch.dtype) -> None:
    """Once the self-check, which needs fp32, is over."""
    for module in model.modules():
        if hasattr(module, "compute_type_is_set"):
            vars(module).update(compute_dtype=dtype, compute_type_is_set=True)
            module.weight.quant_state.dtype = dtype  # what it is unpacked to
