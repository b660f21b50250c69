"""Which of a folder's files hold its weights. Needs no torch."""

from pathlib import Path

from tunewell.errors import Refused
from tunewell.files import read_json

# In the order in which transformers and PEFT look for them.
MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def leaves_folder(name: Path) -> bool:
    """Return whether a path from a model's files could lead out of the model's folder."""
    return name.is_absolute() or ".." in name.parts


def weight_files(folder: Path) -> list[Path]:
    """Return a folder's weight file, or the shards that its index names, or [] if it has none."""
    is_adapter = (folder / "adapter_config.json").is_file()
    for name in ADAPTER_FILES if is_adapter else MODEL_FILES:
        index = folder / f"{name}.index.json"
        if (folder / name).is_file():
            return [folder / name]
        if index.is_file():
            try:
                names = {Path(shard) for shard in read_json(index)["weight_map"].values()}
            except (ValueError, KeyError, TypeError, AttributeError):
                raise Refused(f"model: {index} is damaged. Copy it again.") from None
            if any(map(leaves_folder, names)):
                raise Refused(f"model: {index} names a file outside its folder. Save it again.")
            shards = [folder / shard for shard in names]
            if any(shard.is_file() for shard in shards):  # a download may bring the index alone
                return sorted(shards)
    return []
