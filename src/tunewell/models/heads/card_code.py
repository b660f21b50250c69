"""What a head needs in order to write the code of its model card."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class Usage:
    """The section of a model card that shows how to use the model."""

    code: list[str]  # lines that follow the definition of `path`, and leave the answer in `result`
    notes: list[str] = field(default_factory=list)  # paragraphs that follow the code


class CardCode(Protocol):
    """Writes the lines that load a saved model or adapter, and collects their imports."""

    config: dict[str, Any]  # the saved config.json, or nothing if an adapter has none
    has_template: bool
    sees_images: bool
    is_adapter: bool
    trust: str  # ", trust_remote_code=True" if the job has that, or else empty

    @property
    def auto_class(self) -> str:
        """The name of the class of transformers that loads the model."""

    def imported(self, module: str, name: str) -> str:
        """Add a name to the code's imports, and return it."""

    def options(self) -> list[str]:
        """Return lines that define `options`, the arguments that set the weights' precision."""

    def casts(self) -> list[str]:
        """Return lines that make a quantized `model` compute in fp32."""

    def loads(self, name: str, arguments: str = "path") -> str:
        """Return the source text of a `from_pretrained` call on the transformers class `name`."""

    def load(self) -> list[str]:
        """Return lines that define `model`."""

    def pipeline(self, variable: str, *options: str, processor: str | None = None) -> list[str]:
        """Return lines that put the head's pipeline into a variable.

        `processor` is an argument that takes the place of the tokenizer.
        """


def plain_source(function: Callable[..., Any]) -> str:
    """Return a function's source without decorators and annotations, which need other names."""
    source = textwrap.dedent(inspect.getsource(function))
    definition = ast.parse(source).body[0]
    assert isinstance(definition, ast.FunctionDef)
    for argument in ast.walk(definition.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    body = source.splitlines()[definition.body[0].lineno - 1 :]
    return "\n".join([f"def {definition.name}({ast.unparse(definition.args)}):", *body, ""])
