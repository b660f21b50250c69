"""A model card's section on use: code that gives `predict`'s answers without tunewell."""

from pathlib import Path
from typing import Any

from tunewell.data.media.images import ranges
from tunewell.exporters import base_model
from tunewell.files import read_json
from tunewell.job.schema import Job
from tunewell.models import heads
from tunewell.models.heads import Head

PATH = 'path = "path/to/this/model"  # its folder, or its name on the Hub'
_MULTIMODAL = "AutoModelForImageTextToText"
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
    """Returns the paragraphs for the model that has been saved in `folder`."""
    model = _SavedModel(folder, job, head, "images" in facts)
    if model.base.has_wrappers:
        return [_MERGE_FIRST]
    notes = [_ABOUT_PRECISION, _ABOUT_MERGING] if model.is_adapter else [_ABOUT_PRECISION]
    if head.output == "embedding":
        code = _embedding(model)
    elif head.is_generative:
        code = _generation(model, job)
    elif head.output == "tokens":
        strategy = "simple" if facts.get("splits_words") else "first"
        code = model.pipeline("tagger", f'aggregation_strategy="{strategy}"')
        code.append('result = tagger("Your text")')
        notes += _about_tags(model, facts)
    elif head.output == "masked":
        code = model.pipeline("fill")
        code.append('result = fill(f"Your {fill.tokenizer.mask_token} text")')
    else:
        code = _classification(model, job)
    if (folder / ranges.FILE).is_file():
        notes.append(
            f"Scale an image of more than 8 bits to 0-255 first. `{ranges.FILE}` has the values "
            "that become black and white."
        )
    return [_block(model.imports(), code), *notes]


def _block(imports: list[str], code: list[str]) -> str:
    return "\n".join(["```python", *imports, "", PATH, *code, "print(result)", "```"])


class _SavedModel:
    """Writes the lines that load a saved model or adapter, and collects their imports."""

    def __init__(self, folder: Path, job: Job, head: Head, sees_images: bool) -> None:
        self.head, self.sees_images = head, sees_images
        self.config = _optional(folder / "config.json")
        self.has_template = (folder / "chat_template.jinja").is_file()
        self._adapter = _optional(folder / "adapter_config.json")
        self.is_adapter = bool(self._adapter)
        self.base = base_model.of_job(job, head) if self._adapter else base_model.BaseModel()
        self.trust = ", trust_remote_code=True" if job.trust_remote_code else ""
        self._names: set[str] = set()  # from transformers

    @property
    def auto_class(self) -> str:
        if self._adapter:
            return heads.AUTO_CLASSES.get(heads.task_type_of(self._adapter) or "", _MULTIMODAL)
        if self.config.get("vision_config"):
            return _MULTIMODAL
        is_encoder_decoder = bool(self.config.get("is_encoder_decoder"))
        return heads.AUTO_CLASSES[self.head.peft_task_types[-1 if is_encoder_decoder else 0]]

    def imports(self) -> list[str]:
        lines = ["import torch"]
        if self.head.output == "embedding":
            lines.append("from sentence_transformers import SentenceTransformer")
        elif self._adapter:
            lines.append("from peft import PeftConfig, PeftModel")
        if self._names:
            lines.append(f"from transformers import {', '.join(sorted(self._names))}")
        return lines

    def options(self) -> list[str]:
        """Returns lines that define `options`, the arguments that set the weights' precision."""
        lines = ['options = {"dtype": torch.float32}']
        if self.base.quantization:
            name, arguments = self.base.quantization
            self._names.add(name)
            lines.append(f'options["quantization_config"] = {name}({", ".join(arguments)})')
        return lines

    def loads(self, name: str, arguments: str = "path") -> str:
        """Returns the call by which one of transformers' classes reads the model's files."""
        self._names.add(name)
        return f"{name}.from_pretrained({arguments}{self.trust})"

    def load(self) -> list[str]:
        """Returns lines that define `model`."""
        if not self._adapter:
            return [f"model = {self.loads(self.auto_class, 'path, dtype=torch.float32')}"]
        lines = ["adapter = PeftConfig.from_pretrained(path)", *self.options()]
        base = "adapter.base_model_name_or_path, revision=adapter.revision"
        arguments = base
        if self.head.has_classes:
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
        if self.head.is_generative:
            self._names.add("GenerationConfig")
            lines.append("model.generation_config = GenerationConfig.from_pretrained(path)")
        return lines

    def pipeline(self, variable: str, *options: str) -> list[str]:
        """Returns lines that put the head's pipeline into a variable."""
        self._names.add("pipeline")
        lines, arguments = [], ["model=path"]
        if self._adapter:
            lines = self.load()
            arguments = ["model=model", "tokenizer=path"]
        if not self.head.reads_text:  # Pillow resizes as in training, and torchvision doesn't
            processor = self.loads("AutoImageProcessor", 'path, backend="pil"')
            lines.append(f"images = {processor}")
            arguments[1:] = ["image_processor=images"]
        if not self._adapter:
            arguments.append("dtype=torch.float32")
        listed = ", ".join([f'"{self.head.pipeline_tag}"', *arguments, *options])
        return [*lines, f"{variable} = pipeline({listed}{self.trust})"]


def _embedding(model: _SavedModel) -> list[str]:
    return [
        *model.options(),
        f"model = SentenceTransformer(path, model_kwargs=options{model.trust})",
        *model.base.casts(),
        'query = model.encode_query("Your question")',
        'passage = model.encode_document("Your text")',
        "result = model.similarity(query, passage)",
    ]


def _classification(model: _SavedModel, job: Job) -> list[str]:
    roles, problem = job.data.columns.roles(), model.config.get("problem_type")
    lines = model.pipeline("classifier")
    options = [f"truncation=True, max_length={job.data.max_length}"]
    if not model.head.reads_text:
        given, options = '"your-image.jpg"', []
    elif "chosen" in roles and model.has_template:
        lines += [
            "messages = [",
            '    {"role": "user", "content": "Your question"},',
            '    {"role": "assistant", "content": "Your text"},',
            "]",
            "text = classifier.tokenizer.apply_chat_template(messages, tokenize=False)",
        ]
        given = "text"
        options.append("add_special_tokens=False")
    elif {"text_pair", "positive", "chosen"} & set(roles):
        given = '{"text": "Your question", "text_pair": "Your text"}'
    else:
        given = '"Your text"'
    if problem == "regression":
        options.append('function_to_apply="none"')
    if problem != "multi_label_classification":
        return [*lines, f"result = classifier({', '.join([given, *options])})"]
    options.append("top_k=classifier.model.config.num_labels")
    return [
        *lines,
        f"scores = classifier({', '.join([given, *options])})",
        'thresholds = getattr(classifier.model.config, "thresholds", {})',
        'result = [each for each in scores if each["score"] >= thresholds.get(each["label"], 0.5)]',
    ]


def _generation(model: _SavedModel, job: Job) -> list[str]:
    lines = model.load()
    is_encoder_decoder = model.auto_class == heads.AUTO_CLASSES["SEQ_2_SEQ_LM"]
    reader = "processor" if model.sees_images else "tokenizer"
    lines.append(f"{reader} = {model.loads(f'Auto{reader.capitalize()}')}")
    if {"text", "input_ids"} & set(job.data.columns.roles()) or not model.has_template:
        lines.append(f'inputs = {reader}(text="Your text", return_tensors="pt")')
    else:
        content = '"Your question"'
        if model.sees_images:
            lines.append(
                'content = [{"type": "image", "path": "your-image.jpg"}, '
                '{"type": "text", "text": "Your question"}]'
            )
            content = "content"
        lines.append(f'messages = [{{"role": "user", "content": {content}}}]')
        template = f"{reader}.apply_chat_template(messages, add_generation_prompt=True"
        if is_encoder_decoder:
            lines.append(f"text = {template}, tokenize=False)")
            lines.append('inputs = tokenizer(text, return_tensors="pt")')
        else:
            lines.append(
                f'inputs = {template}, tokenize=True, return_dict=True, return_tensors="pt")'
            )
    answer = "output[0]" if is_encoder_decoder else 'output[0, inputs["input_ids"].shape[1] :]'
    return [
        *lines,
        "output = model.generate(**inputs, do_sample=False, max_new_tokens=256)",
        f"result = {reader}.decode({answer}, skip_special_tokens=True)",
    ]


def _about_tags(model: _SavedModel, facts: dict[str, Any]) -> list[str]:
    if facts.get("splits_words"):
        notes = [
            "This model was trained on entities that begin or end within a word, and tags every "
            'token, so use `aggregation_strategy="simple"`. It follows each token\'s likeliest '
            "tag, whereas `tunewell predict` cuts a word only where that is far likelier than "
            "keeping it whole. So the pipeline may return a piece of a word where the model is "
            "unsure."
        ]
    else:
        notes = [
            'Each word\'s tag is that of its first token, so use `aggregation_strategy="first"`. '
            "With a tokenizer that is not WordPiece, the pipeline splits words only at spaces, so "
            "it joins punctuation to the word before it."
        ]
    tags = model.config.get("id2label", {}).values()
    if not all(tag == "O" or tag.startswith(("B-", "I-")) for tag in tags):
        notes.append(
            "The pipeline knows only B- and I-, and joins neighbours of any other one tag."
        )
    return notes


def _optional(file: Path) -> dict[str, Any]:
    return dict(read_json(file)) if file.is_file() else {}
