"""Finds a model's files: in a folder, an earlier run, or a Hub commit. Imports no torch."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tunewell.errors import Refused
from tunewell.files import read_json, write_json
from tunewell.models.download import SMALL_FILES, WEIGHTS, download
from tunewell.models.weights import fingerprint

BASE_NOTE = "base_model.json"


@dataclass(frozen=True)
class ModelSource:
    name: str  # a Hub id, or an absolute path
    commit: str | None  # None unless it is from the Hub
    folder: Path  # holds the configuration and the tokenizer; the weights follow on demand
    base: "ModelSource | None" = None  # the model under an adapter

    @property
    def root(self) -> "ModelSource":
        """The source of the full weights: an adapter's base model, or else this one."""
        return self.base or self

    def folder_with(self, file: str) -> Path:
        """Returns this folder if it has the file, and otherwise the base model's."""
        if (self.folder / file).is_file():
            return self.folder
        return self.root.folder

    def fetch(self, patterns: list[str]) -> None:
        """Downloads more of a Hub model's files into `folder`."""
        if self.commit:
            download(self.name, self.commit, patterns)

    def weights(self) -> Path:
        """Downloads the weights if need be, and returns their folder."""
        self.fetch(WEIGHTS)
        if not any(self.folder.glob("*.safetensors")):
            raise Refused(
                f"model: {self.name} has no safetensors weights, and tunewell never unpickles a "
                ".bin file, which could run code. Convert it with save_pretrained, or set revision "
                "to a conversion on the Hub, such as refs/pr/1."
            )
        return self.folder

    def fingerprint(self) -> str | None:
        """Of a local model's weights. None for one from the Hub, which its commit pins."""
        files = sorted(self.folder.glob("*.safetensors"))
        if self.commit or not files:
            return None
        try:
            return fingerprint.of_files(files)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Refused(
                f"model: the weights in {self.name} are damaged. Copy them again."
            ) from None

    def note_as_base(self, adapter: Path) -> None:
        """Records in an adapter's folder which weights it belongs to."""
        own = self.fingerprint()
        if own:
            write_json(adapter / BASE_NOTE, {"format": 1, "fingerprint": own})


def locate(name: str, revision: str = "main") -> ModelSource:
    """Finds a model, and for an adapter its base model too.

    Of a Hub model only the small files are fetched, so a faulty job is refused without a long wait.

    Args:
        name: A Hub id, or the absolute path of a model's, an adapter's or a run's folder.
        revision: A branch, tag or commit on the Hub.
    """
    folder, commit = Path(name), None
    if not folder.is_absolute():
        folder = download(name, revision, SMALL_FILES)
        commit = folder.name
    elif not folder.is_dir():
        raise Refused(f"model: there is no folder {name}. Give a model's folder or a Hub id.")
    elif (folder / "status.json").is_file():
        folder = _model_of_run(folder, name)

    base = None
    if (folder / "adapter_config.json").is_file():
        base = _locate_base(folder / "adapter_config.json")
        _require_same_base(folder, base)
    elif not (folder / "config.json").is_file():
        raise Refused(
            f"model: {name} holds no config.json, so it is no transformers model. "
            "Give the folder that save_pretrained wrote, or a Hub id."
        )
    return ModelSource(name if commit else str(folder), commit, folder, base)


def _require_same_base(adapter: Path, base: ModelSource) -> None:
    note = adapter / BASE_NOTE
    if not note.is_file() or base.commit:
        return
    with suppress(ValueError, KeyError, TypeError):
        if read_json(note)["fingerprint"] == base.fingerprint():
            return
    raise Refused(
        f"{base.name} no longer holds the weights on which the adapter {adapter} was trained. "
        f"Restore them; or, to put the adapter on these, delete {note}."
    )


def _model_of_run(run: Path, name: str) -> Path:
    if (run / "model").is_dir():
        return run / "model"
    if (run / "ray.json").is_file() and not read_json(run / "ray.json")["mounted"]:
        raise Refused(
            f"The run {name} lies on its cluster. "
            "Use its model from MLflow, or from the Hub after `tunewell push`."
        )
    raise Refused(f"The run {name} has no model yet. Finish it with `tunewell resume`.")


def _locate_base(adapter_config: Path) -> ModelSource:
    try:
        settings = read_json(adapter_config)
        name = str(settings["base_model_name_or_path"])
    except (ValueError, KeyError, TypeError):
        raise Refused(f"{adapter_config} names no base model. Save the adapter again.") from None
    if Path(name).exists():
        name = str(Path(name).absolute())
    if (Path(name) / adapter_config.name).is_file():
        raise Refused(f"{adapter_config} names another adapter as its base. Name the whole model.")
    return locate(name, settings.get("revision") or "main")
