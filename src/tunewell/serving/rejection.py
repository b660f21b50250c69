"""The error that ends one request, in the shape of each protocol."""

from typing import Any

_TEI_TYPES = {429: "Overloaded", 500: "Backend"}
_OPENAI_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
}


class Rejected(Exception):
    """An error that ends one request with an HTTP status. 422 means an unusable input."""

    def __init__(self, status: int, message: str, parameter: str | None = None) -> None:
        """`parameter` names the field at fault. OpenAI's routes report a 422 as 400."""
        super().__init__(message)
        self.status = status
        self.message = message
        self.parameter = parameter

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": self.message, "type": kind, "param": self.parameter, "code": None}
        }

    def for_tei(self) -> dict[str, Any]:
        kind = "Empty" if self.parameter == "empty" else _TEI_TYPES.get(self.status, "Validation")
        return {"error": self.message, "error_type": kind}
