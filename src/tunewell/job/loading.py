"""Loads a job file and its overrides into one validated `Job`, with absolute paths."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tunewell.errors import Refused, nearest, quoted
from tunewell.job import code, migrate, secrets, text
from tunewell.job.paths import Tree, make_absolute
from tunewell.job.schema import MIXTURE, ONE_SOURCE, SOURCES, Job, Source, is_mixture
from tunewell.job.values import Bare

# Setting one key of a pair clears the other.
PAIRS = (("train", "epochs", "steps"), ("train", "batch_size", "batch_tokens"),
         ("data", "eval", "holdout"))  # fmt: skip
# A "blank" is a placeholder such as <lr>, which the user must fill in before training.
BLANK = re.compile(r"<[A-Za-z][^<>\n]*(?<!\s)>")
# The values of these keys may really hold angle brackets, so they are not searched for blanks.
TEXT_KEYS = ("name", "added_tokens", "labels", "template_args", "query_prefix", "passage_prefix",
             "columns", "ignore_columns", "label_separator", "group_by", "sheet",
             "prompt_prefix", "rewards")  # fmt: skip

EXAMPLES = {
    "grpo.rewards": "[rewards.py:correct]",
    "distill.teacher": "runs/NAME",
    "ray.cluster": "NAME",
    "hub.repo": "me/NAME",
}


def load(file: Path | None, *changes: str | Tree) -> Job:
    """Read a job file, apply changes to it, and return the validated job.

    Args:
        file: The job file, if there is one. Its paths are relative to its folder.
        changes: Each a `key=value` override or a dict of keys, applied in turn. Their paths
            are relative to the working folder.

    Example:
        load(Path("job.yaml"), "train.epochs=3", {"lora": {"rank": 16}})
    """
    layers = []
    blanks: set[tuple[str, str]] = set()
    stored = None
    if file is not None:
        from_file = make_absolute(_nest(_read(file)), file.absolute().parent)
        layers.append(from_file)
        if file.with_name("status.json").is_file():  # The file is the stored job of a run.
            stored = from_file
        # Only a saved job has a version. It has been trained with, so it holds no placeholders.
        if "version" not in from_file:
            blanks = set(blanks_in(from_file))
    for change in changes:
        layer = parse_override(change) if isinstance(change, str) else _nest(_plain_copy(change))
        layers.append(make_absolute(layer, Path.cwd()))

    tree: Tree = {}
    for layer in layers:
        _clear_partners(tree, layer)
        tree = _merge(tree, layer)
    tree.setdefault("output", str(Path.cwd() / "runs"))
    _require_filled(tree, blanks, file)
    _include_slurm_file(tree)
    secrets.refuse_in(tree, stored)
    return _validate(tree, f"{file}: " if file else "")


def undumped(dumped: str) -> Job:
    """Parse and validate the YAML text that `dump` returned."""
    return _validate(text.parse(dumped, "The job"), "")


def dump(job: Job, only: set[str] | None = None) -> str:
    """Return a job as YAML text. If `only` is given, include just those top-level keys."""
    return text.dump(job.model_dump(include=only, exclude_none=True))


def require_only(
    overrides: Iterable[str], allowed: tuple[str, ...], occasion: str, harmless: Iterable[str] = ()
) -> None:
    """Raise `Refused` if an override sets anything outside the `allowed` keys and sections.

    `harmless` lists exact `key=value` settings that are accepted anyway. `occasion` completes the
    message "KEY can't be set ...".
    """
    for override in overrides:
        written = override.partition("=")[0]
        # A section may be given whole, as in compute={device: cpu}.
        for key, value in list(text.flat(parse_override(override))) or [(written, None)]:
            is_allowed = any(key == name or key.startswith(f"{name}.") for name in allowed)
            if not is_allowed and f"{key}={value}" not in harmless:
                raise Refused(f"{key} can't be set {occasion}. These can: {', '.join(allowed)}.")


def parse_override(override: str) -> Tree:
    """Turns "train.epochs=3" into {"train": {"epochs": "3"}}."""
    key, equals, written = override.partition("=")
    if not equals or not all(key.split(".")):
        secrets.refuse_tokens(override)
        raise Refused(
            f"{quoted(override)} is not an override. Write key=value, as in train.epochs=3."
        )
    value: Any
    if written in text.NULLS:
        value = None
    elif len(written) > 1 and written[0] + written[-1] in ("[]", "{}", '""', "''"):
        value = text.parse(written, f"The value of {key}")
    else:
        value = Bare(written)
    for part in reversed(key.split(".")):
        value = {part: value}
    return dict(value)


def _require_filled(tree: Tree, blanks: set[tuple[str, str]], file: Path | None) -> None:
    """Raise `Refused` if a placeholder of the job file, such as <lr>, is still unfilled."""
    unfilled = [
        f"{key} ({' and '.join(BLANK.findall(value))})"
        for key, value in blanks_in(tree)
        if (key, value) in blanks
    ]
    if unfilled:
        raise Refused(
            f"{file} still has blanks: {', '.join(unfilled)}. Fill them in, or override them."
        )


def _include_slurm_file(tree: Tree) -> None:
    """Replaces `slurm.file` by the keys in that file. The job's own keys win."""
    slurm = tree.get("slurm")
    if not isinstance(slurm, dict) or not isinstance(slurm.get("file"), str):
        return
    site = _nest(_read(Path(slurm.pop("file"))))
    if isinstance(site.get("slurm"), dict):
        site = site["slurm"]
    tree["slurm"] = _merge(site, slurm)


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


def _nest(tree: Tree, prefix: str = "") -> Tree:
    """Turns a dotted key, as in `data.train: x`, into the sections that it stands for."""
    nested: Tree = {}
    for key, value in tree.items():
        first, dot, rest = str(key).partition(".")
        inner = {rest: value} if dot else value
        if isinstance(inner, dict) and _is_section(prefix + first):
            inner = _nest(inner, f"{prefix}{first}.")
        if first in nested:
            inner = _join(nested[first], inner, prefix + first)
        nested[first] = inner
    return nested


def _is_section(key: str) -> bool:
    """Return whether a key is a section of the job, within which dotted keys mean nesting.

    In any other mapping, such as that of `data.labels`, a dot is part of a name.
    """
    names = key.split(".")
    if names[0] == "data":
        return len(names) == 1 or names[1] in (*SOURCES, "columns")
    return (len(names) == 1 and key != "env") or key == "compute.deepspeed"


def _join(first: Any, second: Any, key: str) -> Any:
    """Merge two values for one section, as when a file has both `data:` and `data.train:`."""
    if key.removeprefix("data.") in SOURCES:
        first, second = (v if isinstance(v, dict) else {"path": v} for v in (first, second))
    if not isinstance(first, dict) or not isinstance(second, dict):
        raise Refused(f"The key {key} is set twice. Keep one of the two.")
    joined = first | second
    for name in first.keys() & second.keys():
        joined[name] = _join(first[name], second[name], f"{key}.{name}")
    return joined


def _plain_copy(value: Any) -> Any:
    """Copies keys given from Python into the types that a job file would have."""
    if isinstance(value, Mapping):
        return {key: _plain_copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_copy(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return code.register(value) if callable(value) else value


def _clear_partners(tree: Tree, layer: Tree) -> None:
    """For each key of `PAIRS` that `layer` sets, remove its alternative from `tree`.

    For example, an override of `train.steps` removes the job file's `train.epochs`.
    """
    for section, first, second in PAIRS:
        old, new = tree.get(section), layer.get(section)
        if not isinstance(old, dict) or not isinstance(new, dict):
            continue
        if new.get(first) is not None:
            old.pop(second, None)
        if new.get(second) is not None:
            old.pop(first, None)


def _merge(old: Tree, new: Tree) -> Tree:
    """Merges mappings key by key. Any other value replaces the old one, and None removes it."""
    merged = dict(old)
    for key, value in new.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and _changes_a_list(merged.get(key), value):
            merged[key] = _merge_into_mixture(merged[key], value, key)
        elif isinstance(value, dict):
            earlier = merged.get(key)
            inner = _merge(earlier if isinstance(earlier, dict) else {}, value)
            if inner or not value or key in merged:  # removing lora.rank must not turn LoRA on
                merged[key] = inner
        else:
            merged[key] = value
    return merged


def _changes_a_list(earlier: Any, change: Tree) -> bool:
    """Return whether `change` edits the entries of an earlier list of data sources."""
    if "path" in change:  # A new path replaces the whole list.
        return False
    if isinstance(earlier, dict) and isinstance(earlier.get("path"), list):
        return any(str(key).isdecimal() for key in change)
    return is_mixture(earlier)


def _merge_into_mixture(earlier: Any, change: Tree, split: str) -> list[Tree]:
    """Apply a change to a list of data sources, and return the new list.

    `data.train.2.limit=9` changes the second source, and `data.train.limit=9` changes each one.
    """
    if isinstance(earlier, dict):  # One source lists several paths. Each becomes a source.
        earlier = [earlier | {"path": path} for path in earlier["path"]]
    sources = [s.model_dump(exclude_none=True) if isinstance(s, Source) else s for s in earlier]
    for key, value in change.items():
        if not str(key).isdecimal():
            sources = [_merge(source, {key: value}) for source in sources]
        elif 1 <= int(key) <= len(sources) and isinstance(value, dict):
            sources[int(key) - 1] = _merge(sources[int(key) - 1], value)
        else:
            raise Refused(
                f"data.{split}.{key}: the sources count from 1 to {len(sources)}. "
                f"Set a key of one, as in data.{split}.1.limit=1000."
            )
    return sources


def blanks_in(tree: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield (dotted key, value) for each value that still has a placeholder such as <lr>."""
    if isinstance(tree, dict):
        for name, value in tree.items():
            if name not in TEXT_KEYS:
                yield from blanks_in(value, f"{key}.{name}".lstrip("."))
    elif isinstance(tree, list):
        for value in tree:
            yield from blanks_in(value, key)
    elif isinstance(tree, str) and BLANK.search(tree) and not os.path.lexists(tree):
        yield key, tree


def _validate(tree: Tree, origin: str) -> Job:
    tree.setdefault("data", {})
    try:
        job = Job.model_validate(tree)
    except ValidationError as error:
        # A mistyped key also makes the intended one missing; the typo is the cause.
        faults = sorted(error.errors(), key=lambda fault: fault["type"] == "missing")
        raise Refused(origin + _explain(faults[0])) from None
    for section, first, second in PAIRS:
        if all(getattr(getattr(job, section), key) is not None for key in (first, second)):
            raise Refused(
                f"{origin}{section}.{first} and {section}.{second} are both set. Keep one."
            )
    if job.slurm and job.ray:
        raise Refused(f"{origin}slurm and ray are both set. Remove one, as in slurm=null.")
    return migrate.upgrade(job)


def _explain(fault: Mapping[str, Any]) -> str:
    """Turn one of pydantic's validation errors into a message for the user."""
    parts = [part for part in fault["loc"] if part not in (ONE_SOURCE, MIXTURE)]
    key = ".".join(str(part + 1) if isinstance(part, int) else part for part in parts)
    if fault["type"] == "extra_forbidden":
        meant = key_meant(re.sub(r"\.\d+\.", ".", key))
        hint = f" Did you mean {meant}?" if meant and meant != key else ""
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
    """Guess which job key the user meant by an unknown one, or return None.

    Prefer a key of the same name in another section, and then the closest spelling.
    """
    keys = sorted(known_keys(), key=lambda key: key.count("."))
    for key in keys:
        if key.split(".")[-1] == written.split(".")[-1]:
            return key
    close = difflib.get_close_matches(written, keys, n=1)
    return close[0] if close else None


def known_keys() -> Iterator[str]:
    """Yield every key of the job schema in dotted form, such as `train.epochs`."""
    schema = Job.model_json_schema()

    def walk(section: Tree, prefix: str) -> Iterator[str]:
        for name, field in section["properties"].items():
            yield prefix + name
            for option in field.get("anyOf", [field]):
                if "$ref" in option:
                    inner = schema["$defs"][option["$ref"].split("/")[-1]]
                    yield from walk(inner, f"{prefix}{name}.")

    return walk(schema, "")
