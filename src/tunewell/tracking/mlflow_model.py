"""Works out what MLflow must store beside a model's files in order to serve it."""

import hashlib
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from tunewell.files import read_json
from tunewell.models.heads import LANGUAGE_MODEL, Head, registry

# The loader of a model whose head brings its own function in place of a pipeline.
LOADER = '''"""Loads this model for MLflow. Written by tunewell, which it doesn't need."""

from pathlib import Path

{imports}


{function}

def _build(folder):
    return tunewell_model.FunctionModel(folder, {arguments})


def _load_pyfunc(path):
    return {load}
'''


class SavedModel:
    """Reads a trained model's folder to find out how MLflow can load and serve it."""

    def __init__(self, folder: Path) -> None:
        self._is_adapter = (folder / "adapter_config.json").exists()
        self.gives_vectors = (folder / "modules.json").exists()
        self._config: dict[str, Any] = {}
        self._head: Head | None = None
        with suppress(OSError, KeyError):
            self._config = read_json(folder / "config.json")
            class_name = self._config["architectures"][0]
            self._head = registry.of_model_class(class_name) or LANGUAGE_MODEL
        if self._is_adapter and self._head is None:
            self._head = registry.of_adapter(read_json(folder / "adapter_config.json"))

    @property
    def pipeline_task(self) -> str | None:
        """The transformers pipeline with which MLflow can serve the model, or None if it can't."""
        head = self._head
        if head is None or self._is_adapter or self.gives_vectors:
            return None
        if head.media:  # MLflow's pipeline would open any path or URL that a request names.
            return None
        return head.pipeline_task(self._config)

    @property
    def gives_labels(self) -> bool:
        """Whether the result for a row is a label with its score."""
        return self._head is not None and self._head.scores_labels

    @property
    def input_names(self) -> list[str]:
        """The columns that a request must have. There are none if any single column will do."""
        head = self._head
        return head.standalone_inputs() if head and head.standalone else []

    def requirements(self) -> list[str]:
        """List the packages that are needed to load the model."""
        requirements = [_pin("torch"), _pin("transformers")]
        if self._is_adapter:
            requirements.append(_pin("peft"))
        if self.gives_vectors:
            requirements.append("sentence-transformers")
        if self._head:
            requirements += self._head.requirements
        return requirements

    def modules(self, scratch: Path, *, has_local_base: bool) -> list[Path]:
        """Return the source files that go with the model, starting with the one that loads it.

        If that one has to be written for the model's head, it is put into `scratch`.
        """
        names = ["tunewell_adapter", "tunewell_model"] if has_local_base else ["tunewell_model"]
        files = [Path(__file__).with_name(f"{name}.py") for name in names]
        head = self._head
        if head is None or head.standalone is None:
            return files
        task_type = head.task_type(bool(self._config.get("is_encoder_decoder")))
        arguments = [
            repr(head.auto_class_name_for(task_type)),
            head.standalone.__name__,
            repr(self.input_names),
            repr(list(head.settings)),
        ]
        source = LOADER.format(
            imports="\n".join(f"import {name}" for name in names),
            function=head.standalone_source(),
            arguments=", ".join(arguments),
            load="tunewell_adapter.load(path, _build)" if has_local_base else "_build(Path(path))",
        )
        # MLflow imports a loader by its name, and one process may load several models.
        loader = scratch / f"tunewell_{hashlib.sha256(source.encode()).hexdigest()[:12]}.py"
        loader.write_text(source, encoding="utf-8")
        return [loader, *files]


def _pin(package: str) -> str:
    """Return a requirement for the installed version, without a local part such as +cpu."""
    return f"{package}=={metadata.version(package).partition('+')[0]}"
