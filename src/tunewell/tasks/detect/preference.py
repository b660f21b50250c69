"""Finds chosen and rejected answers for DPO and reward models, and rated answers for KTO."""

from collections.abc import Mapping

from tunewell.data import columns
from tunewell.data.chat.conversations import shared_prompt
from tunewell.data.columns import Header, Roles
from tunewell.data.labels import label_cells
from tunewell.data.labels.ratings import rating_of
from tunewell.data.rows import Chunk, is_filled
from tunewell.tasks.detect import sft
from tunewell.tasks.detect.base import ColumnDetector

RATINGS = ("kto_tag", "label", "thumbs", "feedback", "rating", "good", "desirable")
_SFT = sft.SftDetector(sft.SHAPES)


class DpoDetector(ColumnDetector):
    """Finds a chosen and a rejected answer, and the prompt unless the answers include it."""

    def guess_roles(self, header: Header) -> Roles:
        if self.fits(header.given) and "prompt" in header.given:
            return header.given
        roles = {
            "prompt": header.only(["prompt"]) or header.prompt(columns.PROMPTS + columns.MESSAGES),
            "chosen": header.first(["chosen", "chosen_messages", "preferred_output"]),
            "rejected": header.first(["rejected", "rejected_messages", "non_preferred_output"]),
            "tools": header.first([*columns.TOOLS, "input.tools"]),
        }
        is_openai_format = bool(header.first(["input.messages"]))
        if is_openai_format:
            roles["prompt"] = ["input.messages"]
        roles |= header.given
        for role, names in header.beside_prompt(roles["prompt"]).items():
            roles.setdefault(role, [] if is_openai_format else names)
        are_whole = all(header.holds_lists(roles[role]) for role in ("chosen", "rejected"))
        if not roles["prompt"] and not are_whole:
            if not _begin_alike(header, roles):
                return {}  # Without a prompt, each answer must be a whole conversation.
            roles["prompt"] = roles["chosen"]
        return columns.without_empty(roles)

    def suggest_roles(self, names: list[str], sample: Chunk) -> list[Roles]:
        (answers,) = super().suggest_roles(names, sample)
        pair = columns.names_in(answers)
        header = Header.of(sample, {}, taken=(), task_is_given=True)
        differ = len({str(sample.cells(name)) for name in pair}) == 2
        if not differ or header.holds_lists(pair[:1]) != header.holds_lists(pair[1:]):
            return []
        others = [name for name in names if name not in pair]
        return [{"prompt": [name]} | answers for name in others[:3]] or [answers]

    def input_roles(self, trained: Roles) -> Roles:
        """Without a column of prompts, the chosen conversation serves as the input."""
        roles = super().input_roles(trained)
        return roles if "prompt" in trained else roles | {"messages": trained["chosen"]}


class RewardDetector(DpoDetector):
    """Trains on DPO's columns. The answers are inputs here, since the model scores them."""

    def input_roles(self, trained: Roles) -> Roles:
        return trained

    def answer_role(self, trained: Roles) -> None:
        return None

    def guess_inputs(self, header: Header) -> Roles:
        """Find pairs of answers, single answers, or else plain texts to score as they are."""
        pairs = self.guess_roles(header)
        roles = pairs if self.fits(pairs) else _SFT.guess_roles(header)
        roles = {role: names for role, names in roles.items() if role != "label"}
        if self.fits(roles) or (_SFT.fits(roles) and "input_ids" not in roles):
            return roles
        return columns.without_empty({"text": header.only(header.free)})


class KtoDetector(ColumnDetector):
    """Finds the columns of supervised fine-tuning, and one that rates the answer as good or bad."""

    def guess_roles(self, header: Header) -> Roles:
        given = header.given
        ratings = given.get("label") or [name for name in RATINGS if name in header.free]
        if "label" not in given or not header.task_is_given:
            ratings = [name for name in ratings if _holds_ratings(header, name)]
        if not ratings or "text" in given:
            return {}
        others = {role: names for role, names in given.items() if role != "label"}
        free = [name for name in header.free if name not in ratings]
        return _SFT.guess_roles(Header(header.sample, others, free, True)) | {"label": ratings[:1]}

    def wins(self, header: Header, roles: Roles, rivals: Mapping[str, Roles]) -> bool:
        """KTO is preferred to `sft`, which would leave out the answers that are rated as bad."""
        return "classify" not in rivals and "dpo" not in rivals


def _begin_alike(header: Header, roles: Roles) -> bool:
    """Return whether both answers start with their prompt, which is TRL's implicit prompt."""
    if not roles["chosen"] or not roles["rejected"] or len(header.free) > 2:
        return False
    chosen, rejected = (header.sample.cells(roles[role][0]) for role in ("chosen", "rejected"))
    shared = list(map(shared_prompt, map(str, chosen), map(str, rejected)))
    return sum(map(bool, shared)) > 0.9 * len(shared)


def _holds_ratings(header: Header, column: str) -> bool:
    """Return whether a column says good or bad. Numbers that stand for named classes don't."""
    cells = list(filter(is_filled, header.sample.cells(column)))
    readable = sum(rating_of(cell) is not None for cell in cells)
    if {0, -1} <= set(label_cells.numbers_of([str(cell).strip() for cell in cells])):
        return False  # Beside 0, a -1 is a third grade or marks a row that nobody has rated.
    if header.task_is_given:
        return readable > len(cells) / 2  # The other cells are refused row by row.
    names = header.sample.class_names.get(column, ())
    agree = all(rating_of(name) == bool(number) for number, name in enumerate(names))
    return 0 < readable == len(cells) and agree and column != "rating"
