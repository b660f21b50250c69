"""Keeps the promise of a tool's `strict: true`: no call that breaks its schema reaches the client.

Decoding is not constrained, so the calls are checked once they have been generated.
"""

from typing import Any

from tunewell.errors import Refused, first_line, quoted, require_extra
from tunewell.serving.rejection import Rejected

_LOOSEN = "Set the tool's `strict` to false"


class StrictTools:
    """The schemas of a request's strict tools. Each method raises `Rejected`."""

    def __init__(self, tools: list[dict[str, Any]] | None) -> None:
        """Take tools that have been read into a prompt, so that each has a name."""
        self._validators: dict[str, Any] = {}
        for tool in tools or []:
            function = tool.get("function") or tool
            if function.get("strict") or tool.get("strict"):
                self._validators[function["name"]] = _validator(function["name"], function)

    def check(self, calls: list[dict[str, Any]]) -> None:
        """Raise `Rejected` if a call of a strict tool breaks that tool's schema."""
        for function in (call["function"] for call in calls):
            if function["name"] not in self._validators:
                continue
            name = quoted(function["name"])
            try:
                errors = self._validators[function["name"]].iter_errors(function["arguments"])
                fault = next(errors, None)
            except Exception as error:  # such as a `$ref` that leads nowhere
                cause = f"The schema of the tool {name} can't be followed ({first_line(error)})"
                raise Rejected(422, f"{cause}. Correct it.", "tools") from None
            if fault:
                raise Rejected(
                    422,
                    f"The model called the strict tool {name} with arguments that break its "
                    f"schema: at {fault.json_path}, {fault.message}. {_LOOSEN} to get such calls.",
                    "tools",
                )


def _validator(name: str, function: dict[str, Any]) -> Any:
    """Build the validator of a tool's parameters, or reject the request if that can't be done."""
    try:
        require_extra("serve", "A strict tool", "jsonschema")
    except Refused as missing:
        raise Rejected(422, f"{missing} {_LOOSEN} to do without.", "tools") from None
    import jsonschema  # type: ignore[import-untyped]
    import referencing

    schema = function.get("parameters") or {}
    try:
        jsonschema.Draft202012Validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        cause = f"The parameters of the strict tool {quoted(name)} are no JSON Schema"
        raise Rejected(422, f"{cause}: {error.message}. Correct them.", "tools") from None
    # With an empty registry, a `$ref` to an address is never fetched.
    return jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
