"""Has llama.cpp's converter write a model, and then checks and completes its file."""

import re
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf

from tunewell.errors import Refused
from tunewell.exporters.gguf import llama_cpp, settings
from tunewell.exporters.gguf.vocabulary import GgufVocabulary
from tunewell.files import read_json, write_json

# The converter takes these from the base model's files. `Vocabulary.add_prompting_to` has the
# trained ones.
_PROMPTING = re.compile(
    r"general\.sampling\..*|tokenizer\.chat_template.*"
    r"|tokenizer\.ggml\.(add_(bos|eos)_token|(bos|eos|eot|eom)_token_ids?)"
)
_WRITTEN_ANYWAY = re.compile(r"GGUF\..*|general\.(architecture|name)")


def write(
    file: Path,
    folder: Path,
    config: Any,
    vocabulary: GgufVocabulary,
    *,
    quantize: str,
    name: str,
    has_own_head: bool,
) -> None:
    """Convert the model in `folder` to a GGUF file, and then check and complete that file.

    `has_own_head` says that the output layer is not tied to the embeddings.
    """
    theirs = file.with_name("converted.gguf")
    llama_cpp.convert(folder, theirs, quantize)
    reader = gguf.GGUFReader(theirs)
    config = config.get_text_config()
    _require_whole(reader, config, has_own_head)

    architecture = reader.fields["general.architecture"].contents()
    values = {key: field.contents() for key, field in reader.fields.items()}
    if config.model_type in settings.ARCHITECTURES:
        values[f"{architecture}.context_length"] = settings.context_length(config)
    with closing(gguf.GGUFWriter(file, architecture)) as writer:
        writer.add_name(name)
        for key, field in reader.fields.items():
            is_replaced = key.startswith("tokenizer.") and not vocabulary.unknown
            if not (is_replaced or _PROMPTING.fullmatch(key) or _WRITTEN_ANYWAY.fullmatch(key)):
                item_type = field.types[-1] if len(field.types) > 1 else None
                writer.add_key_value(key, values[key], field.types[0], item_type)
        if not vocabulary.unknown:
            vocabulary.add_tokens_to(writer, len(reader.fields["tokenizer.ggml.tokens"].data))
        vocabulary.add_prompting_to(writer)
        for tensor in reader.tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    theirs.unlink()


def forbid_own_code(folder: Path) -> None:
    """Remove the references to a model's own code, which the converter may run without asking."""
    for name in ("config.json", "tokenizer_config.json"):
        if (folder / name).is_file():
            content = read_json(folder / name)
            content.pop("auto_map", None)
            write_json(folder / name, content)  # which replaces a link, and not its target


def _require_whole(reader: Any, config: Any, has_own_head: bool) -> None:
    """Refuse a converted file that lacks some of the model's tensors or settings.

    The converter skips those that it doesn't know, and still succeeds.
    """
    names = {tensor.name for tensor in reader.tensors}
    layers = {name.split(".")[1] for name in names if name.startswith("blk.")}
    has_rope_tensors = any(name.startswith("rope_") for name in names)
    has_rope_scaling = any(key.endswith(".rope.scaling.factor") for key in reader.fields)
    rope_type = settings.rope_type(config)

    if "token_embd.weight" not in names or len(layers) < config.num_hidden_layers:
        lost = "the text model's weights"
    elif "tokenizer.ggml.tokens" not in reader.fields:
        lost = "the tokenizer"
    elif has_own_head and "output.weight" not in names:
        lost = "the output layer"
    elif rope_type not in ("default", "dynamic") and not (has_rope_tensors or has_rope_scaling):
        lost = f"rope_type={rope_type}"
    else:
        return
    raise Refused(
        f"llama.cpp's converter leaves out {lost}. A newer llama.cpp may know this model. "
        "Otherwise use `tunewell serve`."
    )
