"""Without llama-server nothing checks a GGUF file, so it must be right or be refused."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

import altered
import published
import tiny
import tunewell
from tunewell.exporters.gguf import llama_cpp, settings, tokenizer_kinds, weights

pytestmark = pytest.mark.shipping
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "rope_theta": 1e4,
}


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """The names of llama.cpp's programs that count as installed, which are none at first."""
    names = []
    find = llama_cpp.find
    monkeypatch.setattr(llama_cpp, "find", lambda name: find(name) if name in names else None)
    return names


def export(run):
    return tunewell.export(run, format="gguf", to="out")


def tensors():
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader("out/model.gguf").tensors}


def field(key):
    return gguf.GGUFReader("out/model.gguf").fields[key].contents()


@pytest.mark.parametrize(
    ("kind", "config", "cause"),
    [
        ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.0}}, "attention_factor=1.0"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 4.0}}, "beta_fast=4.0"),
        ("granite", {"rope_parameters": YARN | {"beta_slow": 2.0}}, "beta_slow=2.0"),
        ("llama", {"rope_parameters": YARN | {"truncate": False}}, "truncate=False"),
        ("llama", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 1.0}}, "mscale=2.0"),
        ("llama", {"hidden_act": "relu"}, "hidden_act=relu"),
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("llama", {"attention_sinks": 4}, "the key attention_sinks"),
        ("qwen2", {"head_dim": 16}, "head_dim=16"),
        ("qwen3", {"attention_bias": True}, "the weight .*_proj.bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma", {"tie_word_embeddings": False}, "not tied"),
        ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping=None"),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_a_setting_that_the_file_would_lack_is_refused(model, programs, kind, config, cause):
    for installed in ([], [llama_cpp.CONVERTER]):
        programs += installed
        with pytest.raises(tunewell.Refused, match=cause):
            export(model(kind, config=config))
        assert not Path("out").exists()


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", {"is_llama_config": True, "rope_interleaved": False, "unsloth_fixed": True}),
        ("qwen2", {"use_mrope": False, "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}}),
        ("gemma", {"hidden_act": "gelu", "hidden_activation": None, "rope_scaling": None}),
        ("gemma2", {"num_hidden_layers": 46, "hidden_size": 4608, "num_attention_heads": 32, "head_dim": 128, "query_pre_attn_scalar": 144,
                    "hidden_act": "gelu_pytorch_tanh", "sliding_window_size": 4096, "cache_implementation": "hybrid"}),
        ("gemma3_text", {"rope_local_base_freq": 10000, "rope_theta": 1000000, "sliding_window_pattern": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ],
)  # fmt: skip
def test_the_oddities_of_published_configs_are_accepted(kind, config):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **config)
        )
    settings.require_support(model)
    assert weights.tensor_names(model).keys() == model.state_dict().keys()


def split_by(*patterns):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*steps, to_bytes])


@pytest.mark.parametrize(
    ("part", "value", "cause"),
    [
        ("pre_tokenizer", split_by("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"\p{N}"), "splitting"),
        ("pre_tokenizer", split_by(tokenizer_kinds.QWEN_2.replace("|'ll", "")), "splitting"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "splitting"),
        ("normalizer", normalizers.NFKC(), "normalizer NFKC"),
        ("token", AddedToken("<turn>", rstrip=True), "<turn>, which is set to rstrip"),
    ],
)
def test_a_tokenizer_that_only_resembles_a_known_one_is_refused(part, value, cause):
    folder = tiny.save(Path("base").absolute(), "llama", added=("<turn>",))
    backend = Tokenizer.from_file("base/tokenizer.json")
    if part == "token":
        backend.add_tokens([value])
    else:
        setattr(backend, part, value)
    backend.save("base/tokenizer.json")
    with pytest.raises(tunewell.Refused, match=cause):
        export(folder)


def test_the_text_part_of_a_smolvlm_is_written_whole():
    tokenizer = tiny.tokenizer()
    text = tiny.DECODERS["llama"] | {
        "model_type": "llama",
        "vocab_size": len(tokenizer),
        "pad_token_id": 1,
    }
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
    }
    config = transformers.Idefics3Config(
        text_config=text, vision_config=vision, image_token_id=5, pad_token_id=1
    )
    model = transformers.Idefics3ForConditionalGeneration(config)
    model.save_pretrained("vlm")
    tokenizer.save_pretrained("vlm")
    export("vlm")
    decoder = model.model.text_model
    assert len(tensors()) == len(decoder.state_dict()) + 1
    expected = decoder.layers[1].mlp.up_proj.weight.detach().half().numpy()
    assert np.array_equal(tensors()["blk.1.ffn_up.weight"], expected)


def test_llama_cpps_three_stop_tokens_go_to_those_that_it_does_not_know_by_name():
    folder = tiny.save(
        Path("base").absolute(), "llama", specials=("<|im_end|>", "<a>", "<b>", "<c>")
    )
    known, *others = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(
        ["<|im_end|>", "<a>", "<b>", "<c>"]
    )
    transformers.GenerationConfig(eos_token_id=[known, *others[:2]]).save_pretrained(folder)
    export(folder)
    assert [field(f"tokenizer.ggml.{name}_token_id") for name in ("eot", "eom")] == others[:2]
    transformers.GenerationConfig(eos_token_id=others).save_pretrained(folder)
    with pytest.raises(tunewell.Refused, match="so many stop tokens"):
        export(folder)


def with_real_tokenizer(kind, **config):
    """The converter knows only published tokenizers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    folder = tiny.save(
        Path("base").absolute(), kind, config={"vocab_size": len(tokenizer)} | config
    )
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", ["llama", "granite"])
def test_a_quantized_base_gives_its_true_weights_on_both_paths(programs, kind):
    programs.append(llama_cpp.CONVERTER)
    quantized, exact = altered.fp8(with_real_tokenizer(kind), Path("fp8").absolute())
    export(str(quantized))
    expected = load_file(Path(exact, "model.safetensors"))["model.layers.0.mlp.up_proj.weight"]
    assert np.array_equal(tensors()["blk.0.ffn_up.weight"], expected.half().numpy())
    assert field("general.sampling.temp") == 0


def test_a_switch_that_the_converter_may_drop_needs_the_check(model, programs):
    programs.append(llama_cpp.CONVERTER)
    with pytest.raises(tunewell.Refused, match=r"scale_attn_weights=False.*Install llama-server"):
        export(model("gpt2", config={"scale_attn_weights": False}))


def test_a_converted_file_without_the_text_model_is_refused(model, programs, monkeypatch):
    def convert(folder, file, quantize):
        assert "auto_map" not in json.loads((folder / "tokenizer_config.json").read_text())
        writer = gguf.GGUFWriter(file, "gpt2")
        writer.add_tensor("output.weight", np.zeros((2, 2), np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    programs.append(llama_cpp.CONVERTER)
    monkeypatch.setattr(llama_cpp, "convert", convert)
    file = Path(shutil.copytree(model("gpt2"), "base"), "tokenizer_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": {"Other": "own.Code"}}))
    with pytest.raises(tunewell.Refused, match="leaves out the text model's weights"):
        export("base")
    assert "auto_map" in file.read_text()


@pytest.mark.parametrize(
    ("source", "warning"),
    [
        (
            "{% for m in messages %}{{ m.content | upper }}{{ m.content }}</s>{% endfor %}",
            "no Modelfile",
        ),
        (
            "{% for m in messages %}{{ loop.index }}. {{ m.content }}</s>{% endfor %}",
            "earlier turns",
        ),
        (published.source_of("llama3_1"), "does not support tools"),
    ],
    ids=["repeated", "numbered", "tools"],
)
def test_a_modelfile_that_would_give_another_prompt_is_not_written_in_silence(
    model, capsys, source, warning
):
    (reported,) = export(model("llama", **published.options(source)))["ollama_warnings"]
    assert warning in reported and warning in capsys.readouterr().err
    assert Path("out/Modelfile").exists() == (warning != "no Modelfile")


def test_a_grpo_runs_reward_file_is_not_executed(model, capsys):
    Path("rewards.py").write_text(
        "open('executed', 'w').close()\n"
        "def short(completions, **_):\n"
        "    return [-len(str(each)) for each in completions]\n"
    )
    rows = [{"prompt": row["prompt"]} for row in tiny.exchanges(4)]
    grpo = "grpo={rewards: ['rewards.py:short'], samples: 2, max_new_tokens: 4}"
    run = tiny.train(model("llama"), rows, grpo, "train.steps=1")
    Path("executed").unlink()
    shutil.copytree(run.path, "received")  # whose copy of the file this process has not run yet
    export("received")
    assert not Path("executed").exists()
