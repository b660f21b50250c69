"""Published chat templates, which TRL's package collects, each on a tiny tokenizer."""

import re
from pathlib import Path

import trl

import tiny

FOLDER = Path(trl.__file__).with_name("chat_templates")
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if "training" not in file.name)
SPECIAL = (
    r"<\|[\w:]+\|?>|<｜[^｜]+｜>|<\w+_of_(?:turn|image|utterance)>|<\w+\|>|<\|\"\|>|</assistant>"
    r"|\[/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS|ARGS|CALL_ID|THINK)\]"
)
ADDED = r"</?think>|</?tool_call>|</?tool_response>"  # whole tokens, but no special ones


def options(source):
    """For `tiny.tokenizer` and the `model` fixture."""
    return {
        "template": source,
        "specials": tuple(sorted(set(re.findall(SPECIAL, source)))),
        "added": tuple(sorted(set(re.findall(ADDED, source)))),
    }


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer(name):
    return tiny.tokenizer(**options(source_of(name)))


def language_model(model, name):
    return model("llama", config={"max_position_embeddings": 4096}, **options(source_of(name)))
