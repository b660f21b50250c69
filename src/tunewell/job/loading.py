"""A job file and its overrides become one checked `Job`, with absolute paths."""

import difflib
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tunewell.errors import Refused, nearest, quoted
from tunewell.job import code, secrets, text
from tunewell.job.schema import SOURCES, Job, Source
from tunewell.job.values import Bare

TEMPLATES = ("auto", "llama2", "alpaca", "chatml", "instruction-answer", "plain")
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# Setting one key of a pair clears the other.
PAIRS = (("train", "epochs", "steps"), ("train", "batch_size", "batch_tokens"),
         ("data", "eval", "holdout"))  # fmt: skip
BLANK = re.compile(r"<[A-Za-z][^<>\n]*(?<!\s)>")
# Keys whose values may well hold angle brackets.
TEXT_KEYS = ("name", "added_tokens", "labels", "template_args", "query_prefix", "passage_prefix",
             "columns", "group_by", "sheet")  # fmt: skip

EXAMPLES = {
    "model": "distilbert/distilbert-base-uncased",
    "ray.cluster": "NAME",
    "hub.repo": "me/NAME",
}

Tree = dict[str, Any]


def load(file: Path | None, *changes: str | Tree) -> Job:
    """The file, then each change in turn: a `key=value` override, or keys given from Python."""
    layers = [] if file is None else [_anchored(_read(file), file.absolute().parent)]
    later = [parse_override(c) if isinstance(c, str) else _copied(c) for c in changes]
    # A saved job has a version, and whatever it holds has been trained with.
    blanks = set(blanks_in(layers[0])) if layers and "version" not in layers[0] else set()
    tree: Tree = {}
    for layer in layers + [_anchored(layer, Path.cwd()) for layer in later]:
        _clear_partners(tree, layer)
        tree = _merged(tree, layer)
    tree.setdefault("output", str(Path.cwd() / "runs"))
    if left := [(key, value) for key, value in blanks_in(tree) if (key, value) in blanks]:
        named = ", ".join(f"{key} ({' and '.join(BLANK.findall(value))})" for key, value in left)
        raise Refused(f"{file} still has blanks: {named}. Fill them in, or override them.")
    if isinstance(slurm := tree.get("slurm"), dict) and isinstance(slurm.get("file"), str):
        site = _read(Path(slurm.pop("file")))
        tree["slurm"] = _merged(
            site["slurm"] if isinstance(site.get("slurm"), dict) else site, slurm
        )
    return _validated(tree, f"{file}: " if file else "")


def undumped(dumped: str) -> Job:
    return _validated(text.parse(dumped, "The job"), "")


def dump(job: Job, only: set[str] | None = None) -> str:
    return text.dump(job.model_dump(include=only, exclude_none=True))


def require_only(overrides: Iterable[str], allowed: tuple[str, ...], occasion: str) -> None:
    for override in overrides:
        parse_override(override)
        key = override.partition("=")[0]
        if not any(key == name or key.startswith(f"{name}.") for name in allowed):
            raise Refused(f"{key} can't be set {occasion}. These can: {', '.join(allowed)}.")


def parse_override(override: str) -> Tree:
    key, equals, written = override.partition("=")
    if not equals or not all(key.split(".")):
        secrets.refuse_tokens(override)
        raise Refused(
            f"{quoted(override)} is not an override. Write key=value, as in train.epochs=3; "
            "a job file comes first."
        )
    value: Any = None if written in text.NULLS else Bare(written)
    if written[:1] + written[-1:] in ("[]", "{}", '""', "''") and len(written) > 1:
        value = text.parse(written, f"The value of {key}")
    for part in reversed(key.split(".")):
        value = {part: value}
    return dict(value)


def _read(file: Path) -> Tree:
    not_a_job = Refused(
        f"{file} is not a job file, which holds keys such as model and data. "
        f"If it is the data, write data.train={file}."
    )
    if file.suffix.lower() in (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx", ".gz"):
        raise not_a_job
    try:
        with file.open("rb") as stream:
            tree = text.parse(stream.read(text.MAX_BYTES + 1), str(file))
    except OSError as error:
        hint = nearest(file.name, {path.name for path in file.parent.glob("*.y*ml")} - {file.name})
        raise Refused(
            f"The job file {file} can't be read: {error.strerror}.{hint} Check the path."
        ) from None
    if not isinstance(tree, dict | None):
        raise not_a_job
    return tree or {}


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copied(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return code.register(value) if callable(value) else value


def _anchored(layer: Tree, base: Path) -> Tree:
    """Makes one layer's paths absolute. A value that names nothing there may be a Hub id."""

    def path(value: Any) -> Any:
        return os.path.normpath(base / _expanded(value)) if isinstance(value, str) else value

    def path_or_id(value: Any) -> Any:
        is_id = isinstance(value, str) and HUB_ID.fullmatch(value)
        return value if value == "" or (is_id and not Path(path(value)).exists()) else path(value)

    def reference(value: Any) -> Any:
        if isinstance(value, list):
            return [reference(item) for item in value]
        return path(value) if code.names_file(value) else value

    for dotted in code.KEYS:
        section_name, _, key = dotted.rpartition(".")
        section = layer.get(section_name) if section_name else layer
        if isinstance(section, dict) and key in section:
            section[key] = reference(section[key])
    if "output" in layer:
        layer["output"] = path(layer["output"])
    if "model" in layer:
        layer["model"] = path_or_id(layer["model"])
    for owner, key in ((layer.get("compute"), "deepspeed"), (layer, "slurm")):
        section = owner.get(key) if isinstance(owner, dict) else None
        section = {"file": section} if isinstance(section, str) else section
        if isinstance(owner, dict) and isinstance(section, dict) and "file" in section:
            owner[key] = section | {"file": path(section["file"])}
    data = layer.get("data")
    if not isinstance(data, dict):
        return layer
    for split in SOURCES:
        if data.get(split) is not None and not isinstance(data[split], Source):
            source = data[split] if isinstance(data[split], dict) else {"path": data[split]}
            if source.get("path") is not None:
                source["path"] = source_paths(source["path"], base)
            data[split] = source
    if isinstance(data.get("labels"), str):
        data["labels"] = path(data["labels"])
    if "template" in data and data["template"] not in TEMPLATES:
        data["template"] = path(data["template"])
    return layer


def source_paths(written: Any, base: Path) -> Any:
    """A source's paths made absolute. `owner/name`, where no such path exists, is a Hub id."""
    if isinstance(written, list):
        return [source_paths(item, base) for item in written]
    if not isinstance(written, str) or not written:
        return written
    path = _expanded(written)
    if not (base / path).exists():
        names_a_file = re.search(r"\.[A-Za-z]{2,7}$", written) or (base / path).parent.exists()
        if HUB_ID.fullmatch(written) and "/" in written and not names_a_file:
            return written
        if glob.has_magic(written):
            base = Path(glob.escape(str(base)))
    return os.path.normpath(base / path)


def _expanded(written: str) -> Path:
    try:
        return Path(written).expanduser()
    except RuntimeError:  # no such user, so the tilde is part of a name
        return Path(written)


def _clear_partners(tree: Tree, layer: Tree) -> None:
    for section, *pair in PAIRS:
        old, new = tree.get(section), layer.get(section)
        if isinstance(old, dict) and isinstance(new, dict):
            for key, partner in (pair, pair[::-1]):
                if new.get(key) is not None:
                    old.pop(partner, None)


def _merged(old: Tree, new: Tree) -> Tree:
    merged = dict(old)
    for key, value in new.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            earlier = merged.get(key)
            inner = _merged(earlier if isinstance(earlier, dict) else {}, value)
            if inner or not value or key in merged:  # removing lora.rank must not turn LoRA on
                merged[key] = inner
        else:
            merged[key] = value
    return merged


def blanks_in(tree: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """The keys whose value still has a blank such as <lr>, with that value."""
    if isinstance(tree, dict):
        for name, value in tree.items():
            if name not in TEXT_KEYS:
                yield from blanks_in(value, f"{key}.{name}".lstrip("."))
    elif isinstance(tree, list):
        for value in tree:
            yield from blanks_in(value, key)
    elif isinstance(tree, str) and BLANK.search(tree) and not os.path.lexists(tree):
        yield key, tree


def _validated(tree: Tree, origin: str) -> Job:
    secrets.refuse_in(tree)
    tree.setdefault("data", {})
    try:
        job = Job.model_validate(tree)
    except ValidationError as error:
        # A mistyped key also makes the intended one missing; the typo is the cause.
        faults = sorted(error.errors(), key=lambda fault: fault["type"] == "missing")
        raise Refused(origin + _explained(faults[0])) from None
    for section, first, second in PAIRS:
        if all(getattr(getattr(job, section), key) is not None for key in (first, second)):
            raise Refused(
                f"{origin}{section}.{first} and {section}.{second} are both set. Keep one."
            )
    if job.slurm and job.ray:
        raise Refused(f"{origin}slurm and ray are both set. Remove one, as in slurm=null.")
    return job


def _explained(fault: Mapping[str, Any]) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        hint = f" Did you mean {meant}?" if (meant := key_meant(key)) else ""
        return f"{key} is not a job key.{hint} `tunewell schema` lists them all."
    if fault["type"] == "missing":
        example = EXAMPLES.get(key, "train.csv")
        key = key.removesuffix(".path")
        return f"{key} is missing. Add it, as in {key}={example}."
    if fault["type"] == "model_type":
        inner = next((known for known in known_keys() if known.startswith(f"{key}.")), key)
        return f"{key} is a section, not a value. Set a key inside it, such as {inner}."
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should be", "it must be")
    return f"{key} can't be {quoted(fault['input'])}: {reason.split(', unable to')[0]}."


def key_meant(written: str) -> str | None:
    """The key of that name in another section, or else the closest."""
    keys = list(known_keys())
    moved = [key for key in keys if key.split(".")[-1] == written.split(".")[-1]]
    return next(iter(moved or difflib.get_close_matches(written, keys, n=1)), None)


def known_keys() -> Iterator[str]:
    """Every dotted key of the schema."""
    schema = Job.model_json_schema()

    def walk(section: Tree, prefix: str) -> Iterator[str]:
        for name, field in section["properties"].items():
            yield prefix + name
            for option in field.get("anyOf", [field]):
                if "$ref" in option:
                    inner = schema["$defs"][option["$ref"].split("/")[-1]]
                    yield from walk(inner, f"{prefix}{name}.")

    return walk(schema, "")
