"""Which column plays which role, and so which task the data is for."""

import itertools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

from tunewell.data.rows import Chunk, folded
from tunewell.errors import Refused, listed, nearest, quoted

Roles = dict[str, list[str]]

TEXTS = ("text", "sentence", "paragraph", "content", "review", "comment", "utterance", "tweet",
         "message", "document", "abstract", "body", "query", "question")  # fmt: skip
PAIRS = (("text", "text_pair"), ("sentence1", "sentence2"), ("sentence_1", "sentence_2"),
         ("premise", "hypothesis"), ("question1", "question2"), ("text1", "text2"),
         ("text_a", "text_b"), ("question", "sentence"))  # fmt: skip
LABELS = ("category", "class", "intent", "target", "topic", "sentiment")
PROMPTS = ("prompt", "instruction", "question", "input")
RESPONSES = ("completion", "response", "answer", "output")
MESSAGES = ("messages", "conversations", "conversation")
EXTRAS = {"context": ("context", "input"), "system": ("system", "system_prompt")}
SCORES = ("score", "similarity", "similarity_score", "relevance", "rating")
ANCHORS = ("anchor", "query", "question")
POSITIVES = ("positive", "passage", "document")
KNOWN_NAMES = frozenset(
    {*TEXTS, *LABELS, *PROMPTS, *RESPONSES, *MESSAGES, *(n for pair in PAIRS for n in pair)}
    | {"label", "labels", "context", "system", "tools", "input_ids", "id"}
    | {"anchor", "positive", "negative", "passage", "score", "chosen", "rejected"}
)
OPTIONAL = ("context", "system", "tools")
# The roles that may stand together, the required ones first.
SHAPES = {
    "classify": (
        (("text", "label"), ("text_pair",)),
        (("text", "score"), ("text_pair",)),
        (("input_ids", "label"), ()),
        (("input_ids", "score"), ()),
    ),
    "sft": (
        (("prompt", "response"), ("context", "system")),
        (("messages",), ("system", "tools")),
        (("text",), ()),
        (("input_ids",), ("label",)),
    ),
    "embed": ((("anchor", "positive"), ("negative",)), (("anchor", "positive", "score"), ())),
    "dpo": ((("chosen", "rejected"), ("prompt", "context", "system", "tools")),),
}
_NUMBERS = " Numbers count from 1, in a table whose roles are all given by number."
_IDENTIFIER = re.compile(r"(.*_)?(id|idx|index|uuid)|unnamed.*|__index_level_\d+__")


@dataclass
class Shape:
    task: str
    roles: Roles
    guessed: bool


def names_in(roles: Roles) -> list[str]:
    return [name for names in roles.values() for name in names]


def spelled(roles: Roles) -> str:
    """Roles as the value of `data.columns`."""

    def word(name: str) -> str:
        return name if re.fullmatch(r"\w+", name) and name != "null" else json.dumps(name)

    def value(names: list[str]) -> str:
        return word(names[0]) if len(names) == 1 else f"[{', '.join(map(word, names))}]"

    return "{" + ", ".join(f"{role}: {value(names)}" for role, names in roles.items()) + "}"


def recognise(sample: Chunk, task: str | None, given: Roles, group_by: str | None = None) -> Shape:
    """Completes the roles that the job gives. Where two readings are possible, refuses."""
    require(sample, given)
    for role in ("label", "score", "messages", "tools", "input_ids"):
        if len(given.get(role, ())) > 1:
            raise Refused(
                f"data.columns.{role} takes one column. Keep one of {listed(given[role])}."
            )
    used = {folded(name) for name in [*names_in(given), group_by or ""]}
    free = [name for name in sample.columns if name not in used and not _IDENTIFIER.fullmatch(name)]
    guesses = {"classify": _classify, "sft": _sft, "embed": _embed, "dpo": _dpo}
    found = {
        name: roles
        for name, guess in guesses.items()
        if task in (None, name) and _fits(name, roles := guess(sample, free, given, task))
    }
    chosen = _likeliest(found, given)
    if chosen is None:
        raise _doubt(sample, task, given, free, found)
    return Shape(chosen, found[chosen], found[chosen] != given or task is None)


def _likeliest(found: dict[str, Roles], given: Roles) -> str | None:
    if len(found) < 2:
        return next(iter(found), None)
    if "dpo" in found and not given:
        return "dpo"
    if "score" in found.get("embed", ()) and "score" in found.get("classify", ()):
        # Scored pairs train an embedding or a reranker, unless their names tell.
        return "embed" if {"anchor", "positive"} & set(names_in(found["embed"])) else None
    if others := {"embed", "dpo"} & set(found):
        return _likeliest({name: found[name] for name in found if name not in others}, given)
    if "score" in found["classify"] and not given:
        return "sft"  # a rating beside an answer
    if "text" in given or (not given and {"text", "input_ids"} & set(found["sft"])):
        return "classify"
    # As Dolly's `category`, which describes an instruction.
    aside = found["classify"].get("label", ["label"])[0] not in ("label", "labels")
    return "sft" if aside and not given else None


def texts_in(sample: Chunk, trained: list[str] | None, key: str) -> list[str]:
    """The columns of a file that holds bare texts: those trained on, or one of a usual name."""
    if trained and all(folded(name) in sample.columns for name in trained):
        return trained
    free = [name for name in sample.columns if not _IDENTIFIER.fullmatch(name)]
    usual = dict.fromkeys((*TEXTS, *ANCHORS, *POSITIVES, "context"))
    if found := _only(free, ["text"]) or _only(free, usual) or _only(free, free):
        return found
    raise Refused(
        f"{key}: {sample.file} has the columns {listed(sample.columns)}, and which holds the texts "
        "is in doubt. Name that column text."
    )


def perhaps_later(sample: Chunk, given: Roles) -> set[str]:
    """Optional columns that would be used, but that the first rows don't have."""
    if {"response", "messages", "chosen"} & set(given):
        names = [name for role in OPTIONAL for name in given.get(role, ())]
    elif set(sample.columns) & {*RESPONSES, *MESSAGES, "chosen"}:
        names = [*EXTRAS["context"], *EXTRAS["system"], "tools", *names_in(given)]
    else:
        names = []
    return set(map(folded, names)) - set(sample.columns)


def require(sample: Chunk, roles: Roles, *, optional: Iterable[str] = ()) -> None:
    """Refuses a file that lacks a column in use."""
    if len(sample.faults) == len(sample):
        fault = sample.faults[0]
        raise Refused(f"{sample.where(0)}: {fault.cause}. {fault.fix}.")
    if not sample.columns:
        raise Refused(f"{sample.file} has no columns. Check that it is the file you meant.")
    for role, names in roles.items():
        for name in names:
            if folded(name) not in sample.columns and role not in optional:
                hint = _NUMBERS if name.isdecimal() else nearest(name, sample.columns)
                key = role if role.startswith(("data.", "--")) else f"data.columns.{role}"
                raise Refused(
                    f"{sample.file} has no column {quoted(name)} for {key}; it has "
                    f"{listed(sample.columns)}.{hint} Correct the key or the file's header."
                )


def _fits(task: str, roles: Roles) -> bool:
    return any(
        set(required) <= set(roles) <= {*required, *optional} for required, optional in SHAPES[task]
    )


def _only(free: list[str], names: Iterable[str]) -> list[str]:
    """The one free column among `names`, as a list; empty if there is none or several."""
    found = [name for name in names if name in free]
    return found if len(found) == 1 else []


def _holds_lists(sample: Chunk, names: list[str]) -> bool:
    return bool(names) and any(isinstance(cell, list) for cell in sample.cells(names[0])[:20])


def _classify(sample: Chunk, free: list[str], given: Roles, task: str | None) -> Roles:
    roles = dict(given)
    if "label" not in roles and "score" not in roles:
        others = [name for name in free if name in LABELS or name.endswith("_label")]
        roles["label"] = _only(free, ("label", "labels")) or _only(free, others)
        roles["score"] = [] if roles["label"] or others else _only(free, SCORES)
    rest = [name for name in free if name not in names_in(roles)]
    if "input_ids" in roles or ("input_ids" in rest and "text" not in roles):
        roles.setdefault("input_ids", ["input_ids"])
        if task is None and _holds_lists(sample, roles.get("label", [])):
            return {}
    elif "text" not in roles:
        pairs = [*PAIRS, *(itertools.product(ANCHORS, POSITIVES) if roles.get("score") else ())]
        if pair := next((pair for pair in pairs if set(pair) <= set(rest)), None):
            roles |= {"text": [pair[0]], "text_pair": roles.get("text_pair", [pair[1]])}
        elif "text" in rest or len(rest) == 1:
            roles["text"] = ["text"] if "text" in rest else rest
        elif not any(name in rest for name in RESPONSES) or "question" not in rest:
            roles["text"] = _only(rest, TEXTS)
    return {role: names for role, names in roles.items() if names}


def _sft(sample: Chunk, free: list[str], given: Roles, task: str | None) -> Roles:
    if _fits("sft", given) and "input_ids" not in given and (task or "text" not in given):
        return given
    roles = dict(given)
    prompts = [name for name in PROMPTS if name in free]
    prompt = given.get("prompt") or _only(free, [n for n in prompts if n != "input"] or prompts)
    response = given.get("response") or _only(free, RESPONSES)
    has_label = any(name in free for name in ("label", "labels"))
    if "input_ids" in given or ("input_ids" in free and not given):
        roles.setdefault("input_ids", ["input_ids"])
        if _holds_lists(sample, label := roles.get("label") or _only(free, ("label", "labels"))):
            roles["label"] = label
        elif label and task is None:
            return {}
    elif has_label and task is None and not given:
        return {}  # a label beside a prompt and a response: either task may be meant
    elif (messages := _only(free, MESSAGES)) and not {"prompt", "response"} & set(given):
        roles |= {"messages": messages, "tools": roles.get("tools") or _only(free, ["tools"])}
        roles.setdefault("system", _only(free, EXTRAS["system"]))
    elif prompt and response:
        roles |= {"prompt": prompt, "response": response}
        for role, names in EXTRAS.items():
            roles.setdefault(role, _only(free, [name for name in names if [name] != prompt]))
    elif not given and "text" in free and (task or len(free) == 1):
        roles["text"] = ["text"]
    elif free and task is None:
        return {}  # other columns stand beside the text, and one may be its label
    return {role: names for role, names in roles.items() if names}


def _embed(sample: Chunk, free: list[str], given: Roles, task: str | None) -> Roles:
    if _fits("embed", given):
        return given
    # Told the task, more pairs can be meant: a question with its answer, or the only two columns.
    score = _only(free, SCORES) or (_only(free, ("label", "labels")) if task else [])
    negatives = [name for name in free if re.fullmatch(r"(hard_)?negative(_?\d+)?", name)]
    rest = [name for name in free if name not in score + negatives]
    pairs = [*itertools.product(ANCHORS, POSITIVES), *(PAIRS if score or task else ())]
    if task:
        pairs += itertools.product((*ANCHORS, *PROMPTS), ("context", *RESPONSES))
        pairs += [(rest[0], rest[1])] if len(rest) == 2 and not given else []
    for anchor, positive in pairs:
        roles = {"anchor": [anchor], "positive": [positive]} | given
        if set(names_in(roles)) <= {*rest, *names_in(given)}:
            extra = {"negative": negatives} if negatives else {"score": score} if score else {}
            return roles | (extra if len(roles) == 2 else {})
    return {}


def _dpo(sample: Chunk, free: list[str], given: Roles, task: str | None) -> Roles:
    if _fits("dpo", given) and "prompt" in given:
        return given
    prompts = [name for name in (*PROMPTS, *MESSAGES) if name in free]
    roles = {
        "prompt": _only(free, ["prompt"])
        or _only(free, [name for name in prompts if name != "input"] or prompts),
        "chosen": _only(free, ["chosen"]),
        "rejected": _only(free, ["rejected"]),
        "tools": _only(free, ["tools"]),
    } | given
    for role, names in EXTRAS.items():
        roles.setdefault(role, _only(free, [name for name in names if [name] != roles["prompt"]]))
    if not roles["prompt"] and not _holds_lists(sample, roles["chosen"]):
        return {}
    return {role: names for role, names in roles.items() if names}


def _doubt(
    sample: Chunk, task: str | None, given: Roles, free: list[str], found: dict[str, Roles]
) -> Refused:
    """Offers the likeliest `data.columns` line for each task."""
    names = free or list(sample.columns)
    texts = {name: [str(cell) for cell in sample.cells(name)] for name in names}
    headless = not set(sample.columns) & KNOWN_NAMES and any(
        len(name) > 30 or name.isdecimal() or name in map(folded, texts[name]) for name in names
    )
    by_length = sorted(names, key=lambda name: -sum(map(len, texts[name])))
    by_variety = sorted(names, key=lambda name: len(set(texts[name])))
    text = next((name for name in TEXTS if name in names), by_length[0])
    label = next((name for name in by_variety if name != text), "COLUMN")
    prompt = next((name for name in PROMPTS if name in names), names[0])
    response = next((n for n in [*RESPONSES, *names] if n in names and n != prompt), "COLUMN")
    offers = {
        "classify": {"text": text, "label": label},
        "sft": {"prompt": prompt, "response": response},
    }
    if task == "embed":
        offers = {task: {"anchor": prompt, "positive": response}}
    elif task == "dpo" or (task is None and "chosen" in names):
        asked = prompt if prompt not in ("chosen", "rejected") else "COLUMN"
        answers = {role: role if role in names else "COLUMN" for role in ("chosen", "rejected")}
        offers = {"dpo": {"prompt": asked} | answers}
    elif "embed" in found:
        offers = {name: {r: n[0] for r, n in roles.items()} for name, roles in found.items()}
    numbers = {name: str(n) for n, name in enumerate(sample.columns, 1)} if headless else {}
    lines = [
        f"  for {name}: 'data.columns="
        + spelled({role: given.get(role, [numbers.get(c, c)]) for role, c in offer.items()})
        + "'"
        for name, offer in offers.items()
        if task in (None, name)
    ]
    if task is None and "text" in names:
        lines.append("  for a language model on the text alone: task=sft")
    seen = "seems to have no header" if headless else f"has the columns {listed(sample.columns)}"
    cause = f"data.columns={spelled(given)} fits no task" if given else "their roles are in doubt"
    return Refused(f"{sample.file} {seen}, and {cause}. Add a line such as:\n" + "\n".join(lines))
