"""The parameters of each route. One that would change the answer is honoured or refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from tunewell.errors import nearest, quoted
from tunewell.serving.rejection import Rejected

# These say who asks, or how a provider should store, cache or schedule the request.
_HARMLESS = {
    "model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction",
    "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt",
    "cache_salt", "keep_alive", "priority", "request_id", "session_id",
}  # fmt: skip
# Parameters of OpenAI, vLLM and llama.cpp that we lack, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,), "presence_penalty": (0,), "logit_bias": ({},), "logprobs": (False,),
    "top_logprobs": (0,), "response_format": ({"type": "text"},), "modalities": (["text"],),
    "verbosity": ("medium",), "tool_choice": ("auto", "none"), "function_call": ("auto", "none"),
    "echo": (False,), "suffix": ("",), "best_of": (1,), "stream": (False,), "extra_body": ({},),
    "length_penalty": (1,), "use_beam_search": (False,), "min_tokens": (0,), "ignore_eos": (False,),
    "skip_special_tokens": (True,), "include_stop_str_in_output": (False,),
    "add_generation_prompt": (True,), "continue_final_message": (False,),
    "repeat_penalty": (1,), "typical_p": (1,), "mirostat": (0,), "chat_template_kwargs": ({},),
}  # fmt: skip
_Stop = Annotated[str, Field(max_length=256)]
_Ids = Annotated[list[StrictInt], Field(min_length=1)]
_OneOrPair = Annotated[list[str], Field(min_length=1, max_length=2)]
_ByRole = dict[str, str]
Texts = str | _Ids | list[str | list[StrictInt]]
TemplateVariables = dict[str, bool | int | float | str]


class Parameters(BaseModel):
    """What every route takes."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    truncate: bool | None = None  # Unless it is false, long texts are truncated as by `predict`.
    truncation_direction: Literal["Right", "right"] = "Right"


class GenerationParameters(Parameters):
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)  # As in vLLM, 0 and -1 keep every token.
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    seed: int | None = None
    n: int | None = Field(None, ge=1)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


class Chat(GenerationParameters):
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: TemplateVariables | None = None


class Completion(GenerationParameters):
    prompt: str | _Ids | list[str] | list[_Ids]


class Embeddings(Parameters):
    input: Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1)
    input_type: str | None = None


class Predict(Parameters):
    inputs: str | _OneOrPair | _ByRole | list[_OneOrPair | _ByRole]
    raw_scores: bool = False


class Rerank(Parameters):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False


class Vectors(Parameters):
    inputs: Texts
    normalize: bool = True
    prompt_name: str | None = None
    dimensions: int | None = Field(None, ge=1)


Body = TypeVar("Body", bound=Parameters)


def parse(content: bytes | bytearray, shape: type[Body]) -> Body:
    """Read a request's JSON body as one route's parameters, or raise `Rejected`."""
    try:
        body = shape.model_validate_json(content)
    except ValidationError as error:
        fault = error.errors()[0]
        if not fault["loc"]:
            raise Rejected(400, f"The body must be a JSON object: {fault['msg']}.") from None
        name = str(fault["loc"][0])
        raise Rejected(422, f"{name}: {fault['msg']}.", name) from None
    for name, value in (body.model_extra or {}).items():
        if name in _HARMLESS or _asks_for_nothing(name, value):
            continue
        if name in _NEUTRAL:
            message = f"This server doesn't support that value of {name}."
        else:
            suggestion = nearest(name, list(shape.model_fields))
            message = f"This route doesn't support the parameter {quoted(name)}.{suggestion}"
        raise Rejected(422, f"{message} Leave it out.", name)
    return body


def _asks_for_nothing(name: str, value: Any) -> bool:
    """Return whether an unsupported parameter has a value that would change nothing."""
    if value is None or value == []:
        return True
    # Python takes 0 for False, but `logprobs: 0` asks for the chosen tokens' log-probabilities.
    return any(
        value == neutral and isinstance(value, bool) == isinstance(neutral, bool)
        for neutral in _NEUTRAL.get(name, ())
    )
