"""Writes a model card's example code, which gives `predict`'s answers without tunewell."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from tunewell.data.media.images import ranges
from tunewell.exporters import base_model
from tunewell.files import read_json
from tunewell.job.schema import Job
from tunewell.models.heads import Head, auto_classes, registry

PATH = 'path = "path/to/this/model"  # its folder, or its name on the Hub'
_MERGE_FIRST = (
    "The base model was saved from inside a wrapper such as `torch.compile`. transformers finds "
    "none of its weights, and would put this adapter on a random model. Run `tunewell merge` on "
    "this folder first. The merged model loads as usual, and its card has the code."
)
_ABOUT_PRECISION = "`dtype=torch.bfloat16` needs half the memory, and rounds small changes away."
_ABOUT_MERGING = (
    "Don't call `merge_and_unload()` on 16-bit or quantized weights, where much of the adapter "
    "would be lost. For a single model, use `tunewell merge`, which checks its result."
)


def describe(folder: Path, job: Job, head: Head, facts: dict[str, Any]) -> list[str]:
    """Return the paragraphs that show how to use the model which is saved in `folder`."""
    model = _SavedModel(folder, job, head, "images" in facts)
    if model.base.has_wrappers:
        return [_MERGE_FIRST]
    usage = head.usage(model, job, facts)
    notes = [_ABOUT_PRECISION, _ABOUT_MERGING] if model.is_adapter else [_ABOUT_PRECISION]
    notes += usage.notes
    if (folder / ranges.FILE).is_file():
        notes.append(
            f"Scale an image of more than 8 bits to 0-255 first. `{ranges.FILE}` has the values "
            "that become black and white."
        )
    return [_block(model.imports(), usage.code), *notes]


def _block(imports: list[str], code: list[str]) -> str:
    return "\n".join(["```python", *imports, "", PATH, *code, "print(result)", "```"])


class _SavedModel:
    """Writes the lines that load a saved model or adapter. `CardCode` documents its methods."""

    def __init__(self, folder: Path, job: Job, head: Head, sees_images: bool) -> None:
        self.head = head
        self.sees_images = sees_images
        self.config = _optional(folder / "config.json")
        self.has_template = (folder / "chat_template.jinja").is_file()
        self._adapter = _optional(folder / "adapter_config.json")
        self.is_adapter = bool(self._adapter)
        self.base = base_model.of_job(job, head) if self._adapter else base_model.BaseModel()
        self.trust = ", trust_remote_code=True" if job.trust_remote_code else ""
        self._imports: dict[str, set[str]] = defaultdict(set)  # the names from each module

    @property
    def auto_class(self) -> str:
        if self._adapter:
            task_type = registry.task_type_of(self._adapter)
            if task_type is None:
                return auto_classes.MULTIMODAL
        elif self.config.get("vision_config"):
            return auto_classes.MULTIMODAL
        else:
            task_type = self.head.task_type(bool(self.config.get("is_encoder_decoder")))
        return self.head.auto_class_name_for(task_type)

    def imported(self, module: str, name: str) -> str:
        self._imports[module].add(name)
        return name

    def imports(self) -> list[str]:
        """Return the import statements for all the lines that have been written so far."""
        lines = ["import torch"]
        for module, names in sorted(self._imports.items()):
            lines.append(f"from {module} import {', '.join(sorted(names))}")
        return lines

    def casts(self) -> list[str]:
        return self.base.casts()

    def options(self) -> list[str]:
        """Returns lines that define `options`, the arguments that set the weights' precision."""
        lines = ['options = {"dtype": torch.float32}']
        if self.base.quantization:
            name, arguments = self.base.quantization
            self.imported("transformers", name)
            lines.append(f'options["quantization_config"] = {name}({", ".join(arguments)})')
        return lines

    def loads(self, name: str, arguments: str = "path") -> str:
        """Return the source code of a `from_pretrained` call on the transformers class `name`."""
        self.imported("transformers", name)
        return f"{name}.from_pretrained({arguments}{self.trust})"

    def load(self) -> list[str]:
        """Return lines of code that load the model, with any adapter, into the variable `model`."""
        if not self._adapter:
            return [f"model = {self.loads(self.auto_class, 'path, dtype=torch.float32')}"]
        self._imports["peft"] |= {"PeftConfig", "PeftModel"}
        lines = ["adapter = PeftConfig.from_pretrained(path)", *self.options()]
        base = "adapter.base_model_name_or_path, revision=adapter.revision"
        arguments = base
        if self.head.saves_targets:
            lines.append(f"config = {self.loads('AutoConfig')}  # with the labels")
            if self.base.method != "none":
                stored = self.loads("AutoConfig", base)
                lines.append(f"config.quantization_config = {stored}.quantization_config")
            arguments += ", config=config, ignore_mismatched_sizes=True"
        lines.append(f"model = {self.loads(self.auto_class, f'{arguments}, **options')}")
        lines += self.base.casts()
        if self._adapter.get("trainable_token_indices"):
            lines += [
                f"tokens = len({self.loads('AutoTokenizer')})  # some of which may be new",
                "model.resize_token_embeddings(max(tokens, model.get_input_embeddings().num_embeddings))",  # noqa: E501
            ]
        lines.append(
            "model = PeftModel.from_pretrained(model, path).get_base_model()  # with the adapter"
        )
        return lines

    def pipeline(self, variable: str, *options: str, processor: str | None = None) -> list[str]:
        """Return lines of code that assign the model's transformers pipeline to `variable`."""
        self.imported("transformers", "pipeline")
        lines = []
        arguments = ["model=path"]
        if self._adapter:
            lines = self.load()
            arguments = ["model=model", "tokenizer=path"]
        if processor:
            arguments[1:] = [processor]
        if not self._adapter:
            arguments.append("dtype=torch.float32")
        listed = ", ".join([f'"{self.head.pipeline_tag}"', *arguments, *options])
        return [*lines, f"{variable} = pipeline({listed}{self.trust})"]


def _optional(file: Path) -> dict[str, Any]:
    """Read a JSON file, or return an empty dict if it doesn't exist."""
    return dict(read_json(file)) if file.is_file() else {}
