"""Where a model's files are: a folder, an earlier run, or a commit on the Hub. Needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from tunewell.errors import Refused
from tunewell.files import read_json
from tunewell.models.download import DESCRIPTIONS, WEIGHTS, download


@dataclass(frozen=True)
class ModelSource:
    name: str  # a Hub id, or an absolute path
    commit: str | None
    folder: Path  # holds the configuration and the tokenizer; the weights follow on demand
    base: "ModelSource | None" = None  # the model under an adapter

    @property
    def root(self) -> "ModelSource":
        """The source that holds whole weights."""
        return self.base or self

    def folder_with(self, file: str) -> Path:
        return self.folder if (self.folder / file).is_file() else self.root.folder

    def fetch(self, patterns: list[str]) -> None:
        if self.commit:
            download(self.name, self.commit, patterns)

    def weights(self) -> Path:
        """The folder, once its weights are there."""
        self.fetch(WEIGHTS)
        if not any(self.folder.glob("*.safetensors")):
            raise Refused(
                f"model: {self.name} has no safetensors weights, and tunewell never unpickles a "
                ".bin file, which could run code. Convert it with save_pretrained, or set revision "
                "to a conversion on the Hub, such as refs/pr/1."
            )
        return self.folder


def locate(name: str, revision: str = "main") -> ModelSource:
    """Fetches a Hub model's small files only, so that a faulty job is refused without weights."""
    folder, commit = Path(name), None
    if not folder.is_absolute():
        folder = download(name, revision, DESCRIPTIONS)
        commit = folder.name
    elif not folder.is_dir():
        raise Refused(f"model: there is no folder {name}. Give a model's folder or a Hub id.")
    elif (folder / "status.json").is_file():
        if not (folder / "model").is_dir():
            if (folder / "ray.json").is_file() and not read_json(folder / "ray.json")["mounted"]:
                raise Refused(
                    f"The run {name} lies on its cluster. "
                    "Use its model from MLflow, or from the Hub after `tunewell push`."
                )
            raise Refused(f"The run {name} has no model yet. Finish it with `tunewell resume`.")
        folder = folder / "model"
    if (adapter := folder / "adapter_config.json").is_file():
        try:
            settings = read_json(adapter)
            base_name = str(settings["base_model_name_or_path"])
        except (ValueError, KeyError, TypeError):
            raise Refused(f"{adapter} names no base model. Save the adapter again.") from None
        if Path(base_name).exists():
            base_name = str(Path(base_name).absolute())
        if (Path(base_name) / adapter.name).is_file():
            raise Refused(f"{adapter} names another adapter as its base. Name the whole model.")
        base = locate(base_name, settings.get("revision") or "main")
        return ModelSource(name if commit else str(folder), commit, folder, base)
    if not (folder / "config.json").is_file():
        raise Refused(
            f"model: {name} holds no config.json, so it is no transformers model. "
            "Give the folder that save_pretrained wrote, or a Hub id."
        )
    return ModelSource(name if commit else str(folder), commit, folder)
