"""QLoRA's frozen layers: NF4, through bitsandbytes."""

from typing import Any

import torch
import transformers

from tunewell.models.libraries import import_peft
from tunewell.models.spec import ModelSpec
from tunewell.models.weights import lazy


def options(spec: ModelSpec, dtype: torch.dtype, device: str) -> dict[str, Any]:
    """Returns the arguments with which `from_pretrained` loads a model in 4 bits.

    Only the transformer blocks are quantized, since a head may be trained.
    """
    import_peft()  # before transformers imports bitsandbytes its own way
    layer_prefixes = tuple(f"{name}." for name in lazy.layers_of(spec.meta_model))
    outside_layers = [
        name
        for name, module in spec.meta_model.named_modules()
        if isinstance(module, torch.nn.Linear) and not name.startswith(layer_prefixes)
    ]
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=outside_layers,
    )
    target = torch.cuda.current_device() if device == "cuda" else device
    return {"quantization_config": config, "device_map": {"": target}}


def is_quantized(model: torch.nn.Module) -> bool:
    return any(hasattr(weight, "quant_state") for weight in model.parameters())


def convert(model: Any) -> None:
    """Quantizes a model that is in memory already, as loading it with `options` would."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for layer in lazy.layers_of(model).values():
        for name, linear in list(layer.named_modules()):
            if type(linear) is torch.nn.Linear:
                linear_4bit = Linear4bit(linear.in_features, linear.out_features, quant_type="nf4")
                weight = Params4bit(linear.weight.data, quant_type="nf4", module=linear_4bit)
                linear_4bit.weight = weight.to("cpu")  # the move is what quantizes it
                linear_4bit.bias = linear.bias
                layer.set_submodule(name, linear_4bit)
    model.is_loaded_in_4bit = True  # PEFT looks for this
    keep_layout(model)


def keep_layout(model: torch.nn.Module) -> None:
    """Keeps bitsandbytes from repacking the weights.

    On a CPU with bf16 it would do so in an evaluation, for a kernel that can't train.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def compute_in(model: Any, dtype: torch.dtype) -> None:
    """Sets the type that 4-bit layers compute in. Call it after the self-check, which is fp32."""
    for module in model.modules():
        if hasattr(module, "compute_type_is_set"):
            vars(module).update(compute_dtype=dtype, compute_type_is_set=True)
            module.weight.quant_state.dtype = dtype  # what it is dequantized to
