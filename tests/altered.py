"""Tiny checkpoints that are quantized, renamed or incomplete, as other people's often are."""

import json
import math
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny
from tunewell.models.loading.libraries import import_bitsandbytes

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
SEQ2SEQ = {
    "vocab_size": 400, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16, "encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.3,
    "max_position_embeddings": 128, "pad_token_id": 1, "decoder_start_token_id": 1, "eos_token_id": 3,
}  # fmt: skip


def seq2seq(folder, kind):
    """Saves an encoder-decoder of BART's family. Marian's files lack its position tables."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SEQ2SEQ)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    tiny.tokenizer(encoder=True).save_pretrained(folder)
    return str(folder)


def rewritten(source, folder, change=lambda weights: weights, **settings):
    """Copies a model, with its tensors passed through `change` and `settings` in its config."""
    folder = Path(shutil.copytree(source, folder)).absolute()
    weights = change(load_file(Path(source, "model.safetensors")))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return str(folder)


def without(part):
    return lambda weights: {name: value for name, value in weights.items() if part not in name}


def fp8(source, folder, block=(8, 8)):
    """Quantizes each projection with a scale for each block, or with one scale if that is None.

    Returns the folder, and a second one with the weights that the first stands for.
    """
    exact = {}

    def quantize(weights):
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            weight = weights[name]
            height, width = block or weight.shape
            grid = math.ceil(len(weight) / height), math.ceil(weight.shape[1] / width)
            scales = weight.abs().max() / 448 * (1 + torch.rand(grid))
            spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
            spread = spread[: len(weight), : weight.shape[1]]
            weights[name] = (weight / spread).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = scales if block else scales.reshape(())
            if not block:
                weights[name.replace(".weight", ".activation_scale")] = torch.tensor(0.5)
            exact[name] = weights[name].float() * spread
        return weights

    torch.manual_seed(0)
    settings = {
        "quant_method": "fp8",
        "weight_block_size": block,
        "activation_scheme": "dynamic" if block else "static",
    }
    quantized = rewritten(source, folder, quantize, quantization_config=settings)
    return quantized, rewritten(source, f"{folder}-exact", lambda weights: weights | exact)


def mxfp4(source, folder):
    """Gives a gpt-oss random experts in MXFP4."""

    def quantize(weights):
        for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = weights.pop(name).shape
            groups = (experts, outputs, inputs // 32)
            weights[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.randint(120, 124, groups, dtype=torch.uint8)
        return weights

    torch.manual_seed(0)
    return rewritten(source, folder, quantize, quantization_config={"quant_method": "mxfp4"})


def in_4_bits(source, folder, auto=transformers.AutoModelForCausalLM, dtype=None, **settings):
    """Saves a model as bitsandbytes quantizes it, by default in NF4 with double quantization."""
    import_bitsandbytes("This test")
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True} | settings
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    model = auto.from_pretrained(
        source, quantization_config=config, dtype=dtype, device_map={"": "cpu"}, use_kernels=False
    )
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return str(Path(folder).absolute())


def plain_4_bits(folder, dtype=torch.float32):
    """Loads a checkpoint in 4 bits with plain transformers, to train in `dtype`."""
    import_bitsandbytes("This test")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, device_map={"": "cpu"}, use_kernels=False
    )
    for weight in model.parameters():
        if not hasattr(weight, "quant_state"):
            weight.data = weight.data.float()
    for module in model.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = module.weight.quant_state.dtype = dtype
            module.support_avx512bf16_for_cpu = False  # that kernel has no backward pass
    return model
