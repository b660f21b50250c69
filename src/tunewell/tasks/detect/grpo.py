"""Finds the prompts that GRPO samples answers for."""

from tunewell.data import columns
from tunewell.data.columns import Header, Roles
from tunewell.tasks.detect.base import ColumnDetector

PROBLEMS = (*columns.PROMPTS, "problem", "query")


class GrpoDetector(ColumnDetector):
    """Finds prompts or conversations, if the job asks for `grpo`."""

    def guess_roles(self, header: Header) -> Roles:
        if not header.task_is_given:
            return {}
        if self.fits(header.given):
            return header.given
        prompt = header.first(["prompt"]) or header.prompt(PROBLEMS)
        messages = header.only(columns.MESSAGES)
        if messages and prompt != ["prompt"]:
            roles = {"messages": messages, "system": header.only(columns.SYSTEMS)}
        else:
            prompt = prompt or header.only(header.free)
            roles = {"prompt": prompt} | header.beside_prompt(prompt)
        return columns.without_empty(roles | {"tools": header.first(columns.TOOLS)} | header.given)
