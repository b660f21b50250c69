"""Finds a model's files: in a folder, an earlier run, or a Hub commit. Imports no torch."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tunewell.errors import Refused
from tunewell.files import read_json, write_json
from tunewell.job import stored
from tunewell.job.paths import HUB_ID
from tunewell.models.loading.download import (
    PICKLED_WEIGHTS,
    SMALL_FILES,
    WEIGHTS,
    download,
    lists_weights,
)
from tunewell.models.loading.timm_models import is_timm_folder
from tunewell.models.weights import fingerprint
from tunewell.models.weights.files import weight_files

BASE_NOTE = "base_model.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class ModelSource:
    """Where the files of a model or an adapter are. `locate` builds one."""

    name: str  # a Hub id, or an absolute path
    commit: str | None  # None unless it is from the Hub
    folder: Path  # holds the configuration and the tokenizer; the weights follow on demand
    base: "ModelSource | None" = None  # the model under an adapter

    @property
    def root(self) -> "ModelSource":
        """The source of the full weights: an adapter's base model, or else this model itself."""
        return self.base or self

    def folder_with(self, file: str) -> Path:
        """Return this source's folder if it has the file, and otherwise the base model's."""
        if (self.folder / file).is_file():
            return self.folder
        return self.root.folder

    @property
    def processor_folder(self) -> Path | None:
        """The folder with the image processor's settings, or None if the model has none."""
        for folder in (self.folder, self.root.folder):
            files = [folder / name for name in PROCESSOR_FILES if (folder / name).is_file()]
            if any(re.search(b"image|size", file.read_bytes()) for file in files):
                return folder
            if is_timm_folder(folder):
                return folder
        return None

    def processor_settings(self) -> list[str]:
        """Return the text of each of the processor's config files."""
        files = [(self.processor_folder or self.folder) / name for name in PROCESSOR_FILES]
        return [file.read_text(encoding="utf-8") for file in files if file.is_file()]

    @property
    def has_tokenizer(self) -> bool:
        folder = self.folder_with("tokenizer_config.json")
        return any(folder.glob("tokenizer*")) or any(folder.glob("vocab.*"))

    def fetch(self, patterns: list[str]) -> None:
        """Download the files that match `patterns` into `folder`, if the model is on the Hub."""
        if self.commit:
            download(self.name, self.commit, patterns)

    def weights(self) -> Path:
        """Download the weights if need be, and return their folder. safetensors are preferred."""
        present = weight_files(self.folder)
        if not present or present[0].suffix != ".bin":
            self.fetch(WEIGHTS)
        if not weight_files(self.folder) or weight_files(self.folder)[0].suffix == ".bin":
            self.fetch(PICKLED_WEIGHTS)
        files = weight_files(self.folder)
        missing = [file.name for file in files if not file.is_file()]
        if missing:
            raise Refused(f"model: {self.name} lacks the file {missing[0]}. Copy it again.")
        if not files:
            raise self._no_weights()
        return self.folder

    def weight_files(self, *, may_download: bool = True) -> list[Path]:
        """List the files of the weights, downloading them if need be.

        Without `may_download`, a Hub model gives only those files that are in the cache.
        """
        if may_download or not self.commit:
            return weight_files(self.weights())
        if not lists_weights(self.name, self.commit):
            raise self._no_weights()
        return [file for file in weight_files(self.folder) if file.is_file()]

    def _no_weights(self) -> Refused:
        return Refused(
            f"model: {self.name} has no weights in model.safetensors or pytorch_model.bin. "
            "Name a model that transformers loads, or convert it with save_pretrained."
        )

    def fingerprint(self) -> str | None:
        """Return a hash of a local model's weights, or None for a Hub model, pinned by commit."""
        files = [] if self.commit else weight_files(self.folder)
        if not files:
            return None
        try:
            return fingerprint.of_files(files)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise Refused(
                f"model: the weights in {self.name} are damaged. Copy them again."
            ) from None

    def note_as_base(self, adapter: Path) -> None:
        """Save a hash of these weights in an adapter's folder, to identify its base model later."""
        own = self.fingerprint()
        if own:
            write_json(adapter / BASE_NOTE, {"format": 1, "fingerprint": own})


def locate(name: str, revision: str = "main", base_name: str | None = None) -> ModelSource:
    """Find a model's files, and for an adapter those of its base model too.

    Of a Hub model only the small files are fetched, so a faulty job is refused without a long wait.

    Args:
        name: A Hub id, or the absolute path of a model's, an adapter's or a run's folder.
        revision: A branch, tag or commit on the Hub.
        base_name: Where an adapter's base model is, if not where the adapter says.
    """
    folder = Path(name)
    commit = None
    if not folder.is_absolute():
        folder = download(name, revision, SMALL_FILES)
        commit = folder.name
    elif not folder.is_dir():
        raise Refused(f"model: there is no folder {name}. Name it, or a Hub id, with model=.")
    else:
        run = stored.folder_around(folder)
        if run:
            stored.require_no_links(run)
        if (folder / "status.json").is_file():
            folder = _model_of_run(folder, name)

    base = None
    if (folder / "adapter_config.json").is_file():
        base = _locate_base(folder / "adapter_config.json", base_name)
        _require_same_base(folder, base)
    elif base_name:
        raise Refused(f"model= names an adapter's base, and {name} is a whole model. Leave it out.")
    elif not (folder / "config.json").is_file():
        raise Refused(
            f"model: {name} holds no config.json, so it is not a transformers model. "
            "Give the folder that save_pretrained wrote, or a Hub id."
        )
    return ModelSource(name if commit else str(folder), commit, folder, base)


def _require_same_base(adapter: Path, base: ModelSource) -> None:
    """Refuse a local base model whose weights are not those that the adapter was trained on."""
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
    """Return a run's `model/` folder, or refuse a run that has none on this machine."""
    if (run / "model").is_dir():
        return run / "model"
    if (run / "ray.json").is_file() and not read_json(run / "ray.json")["mounted"]:
        raise Refused(
            f"The run {name} lies on its cluster. "
            "Use its model from MLflow, or from the Hub after `tunewell push`."
        )
    raise Refused(f"The run {name} has no model yet. Finish it with `tunewell resume`.")


def _where_base_is(name: str, adapter: Path) -> str:
    """Return the current path of an adapter's base model, which may have moved with its run.

    `name` is the path or the Hub id that the adapter has recorded.
    """
    run = stored.folder_around(adapter)
    if run is None or not Path(name).is_absolute():
        return name
    places = [name, stored.moved(name, stored.original_output(run), run.parent)]
    if places[1] == name and Path(name).exists():
        return name
    if (adapter / BASE_NOTE).is_file():
        # The project may have moved both before and after the adapter was saved. So look for the
        # end of the path in each folder around the run, and let the fingerprint decide.
        for old in Path(name).parents:
            places += [stored.moved(name, str(old), new) for new in run.parents]
    for place in filter(stored.exists, dict.fromkeys(places)):
        with suppress(Refused):
            _require_same_base(adapter, ModelSource(place, None, Path(place)))
            return place
    return places[1]


def _locate_base(adapter_config: Path, base_name: str | None) -> ModelSource:
    """Find the base model that an adapter's config names, or `base_name` if the user gives one."""
    try:
        settings = read_json(adapter_config)
        name = base_name or str(settings["base_model_name_or_path"])
    except (ValueError, KeyError, TypeError):
        raise Refused(f"{adapter_config} names no base model. Save the adapter again.") from None
    if not base_name:
        name = _where_base_is(name, adapter_config.parent)
    if Path(name).exists():
        name = str(Path(name).absolute())
    elif not base_name and not HUB_ID.fullmatch(name):
        raise Refused(
            f"The base model of {adapter_config.parent} was in {name}, which is gone. Add "
            "model=FOLDER to predict, eval, chat or merge, or correct base_model_name_or_path in "
            f"{adapter_config.name}."
        )
    if (Path(name) / adapter_config.name).is_file():
        raise Refused(f"{adapter_config} names another adapter as its base. Name the whole model.")
    is_same = name == settings.get("base_model_name_or_path")
    return locate(name, (is_same and settings.get("revision")) or "main")
