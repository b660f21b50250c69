"""Finds the columns that supervised fine-tuning reads."""

from tunewell.data import columns
from tunewell.data.checks import free_text
from tunewell.data.columns import Header, Roles, Shape, has_turns
from tunewell.data.rows import Chunk
from tunewell.tasks.detect.base import ColumnDetector

_BESIDE_TURNS = ("system", "tools", "label", "image")
SHAPES = (
    Shape(("prompt", "response"), optional=("context", "history", *_BESIDE_TURNS)),
    Shape(("messages",), optional=_BESIDE_TURNS),
    Shape(("text",)),
    Shape(("input_ids",), optional=("label",)),
    Shape(("image", "response"), optional=("system",)),
)


class SftDetector(ColumnDetector):
    """Finds conversations, prompts with responses, plain documents, or token ids."""

    def guess_roles(self, header: Header) -> Roles:
        given = header.given
        free = header.free
        task_is_given = header.task_is_given
        if "input_ids" in given or ("input_ids" in free and not given):
            return _guess_for_token_ids(header)
        if "image" in header.media and task_is_given and _guess_caption(header):
            return given | {"response": _guess_caption(header)}
        # If the job names only a text and no task, another column may still be a label.
        if self.fits(given) and (task_is_given or "text" not in given):
            return given
        if any(name in free for name in columns.LABELS) and not task_is_given and not given:
            return {}  # Beside a label, even a prompt and a response may be for a classifier.
        if "label" in given and not task_is_given:
            return {}

        messages = header.only(columns.MESSAGES)
        prompt = given.get("prompt") or header.question()
        response = given.get("response") or header.only(columns.RESPONSES)
        if not response:
            prompt, response = _guess_source_and_target(header, prompt)
        roles = dict(given)
        if messages and "prompt" not in given and "response" not in given:
            roles["messages"] = messages
            roles.setdefault("tools", header.first(columns.TOOLS))
            roles.setdefault("system", header.only(columns.SYSTEMS))
        elif prompt and response:
            roles |= {"prompt": prompt, "response": response}
            for role, names in header.beside_prompt(prompt).items():
                roles.setdefault(role, names)
            if header.holds_objects(prompt):
                roles.setdefault("tools", header.first(columns.TOOLS))
        elif len(free) == 1 and len(given) == 1 and {"prompt", "response"} & set(given):
            roles = {"prompt": free, "response": free} | given
        elif not given and "text" in free and (task_is_given or len(free) == 1):
            roles["text"] = ["text"]
        elif free and not task_is_given:
            return {}  # One of the columns beside the text may be its label.
        if has_turns(roles):
            roles.setdefault("label", _guess_rating(header))
        return columns.without_empty(roles)

    def suggest_roles(self, names: list[str], sample: Chunk) -> list[Roles]:
        header = Header(sample, {}, names, task_is_given=True)
        guessed = self.guess_roles(header)
        if has_turns(guessed):
            return [guessed]
        conversations = [name for name in names if header.holds_objects([name])]
        if conversations:
            return [{"messages": conversations[:1]}]
        prompts = (*columns.PROMPTS, "query", *columns.SOURCES)
        prompt = next((name for name in prompts if name in names), names[0])
        responses = (*columns.RESPONSES, *columns.TARGETS, *names)
        others = [name for name in responses if name in names and name != prompt]
        suggestions = [{"prompt": [prompt], "response": others[:1]}] if others else []
        if "text" in names or not others:
            suggestions.append({"text": ["text" if "text" in names else prompt]})
        return suggestions

    def can_mix(self, first: Roles, second: Roles) -> bool:
        return True

    def can_split(self, roles: Roles) -> bool:
        return "text" in roles


def _guess_source_and_target(header: Header, prompt: list[str]) -> tuple[list[str], list[str]]:
    """Return the prompt and the response among columns such as `source` and `target`.

    `prompt` is the column that was already found, if any. The response is empty if there is none.
    """
    sample = header.sample
    target = header.only(columns.TARGETS)
    sources = [name for name in (*columns.SOURCES, *columns.TEXTS) if name in header.free]
    if not target or header.holds_objects(target) or not (prompt or sources):
        return prompt, []
    # `source` may also say where a row came from, and then it has fewer values than the text.
    source = prompt or [max(sources, key=lambda name: len(set(map(str, sample.cells(name)))))]
    if header.task_is_given:
        return source, target
    is_named_source = bool(prompt) or source[0] in columns.SOURCES
    if not is_named_source and (set(header.free) - set(target)) & set(columns.CATEGORIES):
        return prompt, []  # This is a text with its class, as in sentiment towards a target.
    may_be_label = target[0] in ("target", "targets")
    if may_be_label and not free_text.holds_answers(sample, target[0], source[0]):
        return prompt, []
    return source, target


def _guess_caption(header: Header) -> list[str]:
    """Return the only column beside the images, which then holds their captions."""
    names = header.given.get("response") or header.free
    is_alone = len(names) == 1 and set(header.given) <= {"response", "system"}
    is_asked = "response" in header.given and header.prompt(columns.PROMPTS)
    is_conversation = header.only(columns.MESSAGES) or header.holds_objects(names)
    return names if is_alone and not is_asked and not is_conversation else []


def _guess_rating(header: Header) -> list[str]:
    """Return the column of a KTO data set that says whether a response is a good one."""
    column = header.first(["kto_tag", "label"])
    cells = {str(cell).lower() for cell in header.sample.cells(column[0])} if column else set()
    return column if column == ["kto_tag"] or cells <= {"true", "false"} else []


def _guess_for_token_ids(header: Header) -> Roles:
    """Guess the roles of rows that are already tokenized, with or without a label per token."""
    roles = dict(header.given)
    roles.setdefault("input_ids", ["input_ids"])
    label = roles.get("label") or header.only(columns.LABELS)
    if header.holds_lists(label):
        roles["label"] = label
    elif label and not header.task_is_given:
        return {}  # A single label for the whole row is meant for a classifier.
    return roles
