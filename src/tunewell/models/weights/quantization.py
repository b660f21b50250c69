"""How a checkpoint was quantized, according to its config.json. Needs no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tunewell.errors import Refused
from tunewell.files import read_json

KEY = "quantization_config"
USE_THE_ORIGINAL = (
    "Name the unquantized model, and set lora.quantize=4bit if it doesn't fit in memory."
)
_TITLES = {"gptq": "GPTQ", "awq": "AWQ", "bitsandbytes": "bitsandbytes in 8 bits"}


@dataclass(frozen=True)
class Quantization:
    """A checkpoint's quantization method, and the `quantization_config` that describes it."""

    method: Literal["none", "bnb-4bit", "fp8", "mxfp4"] = "none"
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def is_4bit(self) -> bool:
        """Whether bitsandbytes has stored the model in 4 bits, so that it trains as QLoRA."""
        return self.method == "bnb-4bit"


def of_folder(folder: Path, name: str | None = None) -> Quantization:
    """Return the quantization of the model in a folder, and refuse a method that we can't read.

    Args:
        folder: Holds the model's config.json.
        name: What a refusal calls the model. By default it is the folder.
    """
    config = read_json(folder / "config.json")
    settings = config.get(KEY) or (config.get("text_config") or {}).get(KEY)
    if not settings:
        return Quantization()
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if isinstance(settings, dict) and settings.get("load_in_4bit"):
        return Quantization("bnb-4bit", settings)
    if method in ("fp8", "mxfp8"):
        return Quantization("fp8", settings)
    if method == "mxfp4":
        return Quantization("mxfp4", settings)
    title = _TITLES.get(str(method), method or f"a method that its {KEY} doesn't name")
    raise Refused(
        f"model: {name or folder} is quantized with {title}, and tunewell reads only "
        f"bitsandbytes' 4 bits, FP8 and MXFP4. {USE_THE_ORIGINAL}"
    )


def remove_from(config: Any) -> None:
    """Remove the quantization from a transformers config that is to describe plain weights."""
    for section in (config, config.get_text_config()):
        vars(section).pop(KEY, None)
