"""Loads and prepares QLoRA's frozen layers, which bitsandbytes holds in 4 bits."""

import re
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from tunewell.console import shell_word
from tunewell.errors import Refused, listed, require_extra
from tunewell.job.schema import Lora
from tunewell.models.loading.libraries import import_bitsandbytes
from tunewell.models.spec import ModelSpec
from tunewell.models.weights import lazy, quantization
from tunewell.models.weights.stored import Stored

NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def is_stored_in_4_bits(spec: ModelSpec) -> bool:
    """Return whether the model, or an adapter's base, was saved in 4 bits by bitsandbytes.

    Refuse a model that is quantized by a method that can't be read.
    """
    root = spec.source.root
    return quantization.of_folder(root.folder, root.name).is_4bit


def as_qlora(lora: Lora | None, spec: ModelSpec) -> Lora:
    """Return the job's LoRA settings with 4-bit quantization on. Refuse a job without LoRA."""
    if lora is None:
        fix = "name the unquantized model"
        if spec.source.base:
            fix = f"run `tunewell merge {shell_word(spec.source.name)}` and start from the result"
        raise Refused(
            f"model: {spec.source.root.name} is stored in 4 bits, and such weights can't be "
            f"trained. Add 'lora={{}}' to train an adapter (QLoRA). For full fine-tuning, {fix}."
        )
    require_extra("qlora", "A model that is stored in 4 bits", "bitsandbytes")
    return lora.model_copy(update={"quantize": "4bit"})


def options(spec: ModelSpec, stored: Stored, dtype: torch.dtype, device: str) -> dict[str, Any]:
    """Return the arguments with which `from_pretrained` loads a model in 4 bits.

    A checkpoint in 4 bits is loaded as it is. Its unquantized layers are found from its files,
    because the list in its config would miss a new head. In any other model only the transformer
    blocks are quantized to NF4, since the head may be trained.
    """
    import_bitsandbytes("Loading a model in 4 bits")  # before transformers imports it its own way
    linear_layers = _linear_layers(spec.meta_model)
    if stored.files.quantization.is_4bit:
        _require_loadable(spec, stored)
        saved = stored.files.quantization.settings
        settings = {key: value for key, value in saved.items() if key.startswith("bnb_4bit_")}
        in_4_bits = stored.in_4_bits
        whole = [name for name in linear_layers if f"{name}.weight" not in in_4_bits]
    else:
        settings = NF4
        whole = outside_blocks(spec.meta_model)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        llm_int8_skip_modules=[f"{re.escape(name)}$" for name in whole],
        **settings | {"bnb_4bit_compute_dtype": dtype},
    )
    target = torch.cuda.current_device() if device == "cuda" else device
    return {"quantization_config": config, "device_map": {"": target}}


def outside_blocks(model: Any) -> list[str]:
    """Return the names of the linear layers that QLoRA leaves unquantized."""
    blocks = tuple(f"{name}." for name in lazy.layers_of(model))
    return [name for name in _linear_layers(model) if not name.startswith(blocks)]


def _linear_layers(model: Any) -> list[str]:
    """Return the names of the layers that bitsandbytes can hold in 4 bits."""
    return [name for name, m in model.named_modules() if type(m) in (torch.nn.Linear, Conv1D)]


def require_trainable(spec: ModelSpec, stored: Stored) -> None:
    """Refuse a checkpoint in 4 bits whose head is quantized too.

    A classifier's head trains in full, and so do an output layer's rows for any new tokens.
    """
    _require_loadable(spec, stored)
    head = spec.head.own_weights(spec.meta_model)
    _require_whole(stored, head, "training needs the head's {} unquantized")


def _require_loadable(spec: ModelSpec, stored: Stored) -> None:
    """Refuse 4-bit weights outside linear layers, such as experts that transformers fuses."""
    linear_weights = {f"{name}.weight" for name in _linear_layers(spec.meta_model)}
    _require_whole(stored, set(stored) - linear_weights, "transformers can't hold {} in 4 bits")


def _require_whole(stored: Stored, names: set[str], cause: str) -> None:
    """Refuse a checkpoint that stores any of the named weights in 4 bits.

    `cause` is part of the message, with `{}` where the names of those weights go.
    """
    in_4_bits = sorted(stored.in_4_bits & names)
    if in_4_bits:
        raise Refused(
            f"model: {stored.name} has too many of its weights in 4 bits: "
            f"{cause.format(listed(in_4_bits, 2))}. {quantization.USE_THE_ORIGINAL}"
        )


def is_quantized(model: torch.nn.Module) -> bool:
    return any(hasattr(weight, "quant_state") for weight in model.parameters())


def convert(model: Any) -> None:
    """Quantize a model that is in memory already, as loading it with `options` would."""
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
    prepare(model, torch.float32)


def prepare(model: Any, dtype: torch.dtype) -> None:
    """Make a newly loaded model's 4-bit layers safe to train, and set their compute dtype."""
    for module in model.modules():
        if not hasattr(module, "compute_type_is_set"):
            continue
        # On a CPU with bf16, bitsandbytes would repack the weights in an evaluation, for a kernel
        # that has no backward pass.
        module.support_avx512bf16_for_cpu = False
        # A checkpoint for FSDP disguises the packed bytes as floats, which a cast would destroy.
        module.weight.data = module.weight.data.view(torch.uint8).reshape(-1, 1)
        module.weight.quant_storage = torch.uint8
    compute_in(model, dtype)


def compute_in(model: Any, dtype: torch.dtype) -> None:
    """Set the type that 4-bit layers compute in."""
    for module in model.modules():
        if hasattr(module, "compute_type_is_set"):
            vars(module).update(compute_dtype=dtype, compute_type_is_set=True)
            module.weight.quant_state.dtype = dtype  # what it is dequantized to
