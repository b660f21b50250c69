"""OpenAI's routes: models, chat, completions and embeddings."""

import base64
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import torch.nn.functional as F
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, StrictInt

from tunewell.data.examples import Example
from tunewell.data.rows import BadRow
from tunewell.inference.options import Decoding
from tunewell.serving import tei
from tunewell.serving.protocol import (
    MAX_ANSWERS,
    Rejected,
    abandoning,
    as_json,
    read_body,
    require_count,
    require_key,
)
from tunewell.serving.writer import Ending, Writer, Writing
from tunewell.tasks.base import Task

routes = APIRouter(prefix="/v1")
MAX_NEW_TOKENS = 1024  # unless the request says otherwise
# What would change the answer and is not done here, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "logprobs": (False,), "logit_bias": ({},), "frequency_penalty": (0,), "presence_penalty": (0,),
    "response_format": ({"type": "text"},), "tool_choice": ("auto", "none"), "echo": (False,),
    "suffix": ("",), "best_of": (1,), "functions": (),
}  # fmt: skip
_Stop = Annotated[str, Field(max_length=256)]
_Ids = Annotated[list[StrictInt], Field(min_length=1)]


class _Generation(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    seed: int | None = None
    n: int | None = Field(None, ge=1)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


class _Chat(_Generation):
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None


class _Completion(_Generation):
    prompt: str | _Ids | list[str] | list[_Ids]


class _Embedding(BaseModel):
    input: tei.Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1)
    input_type: str | None = None


@routes.get("/models")
async def models(request: Request) -> Response:
    require_key(request)
    state = request.app.state
    model = {"id": state.name, "object": "model", "created": state.started, "owned_by": "tunewell"}
    return as_json({"object": "list", "data": [model]})


@routes.post("/embeddings")
async def embeddings(request: Request) -> Response:
    body = await read_body(request, _Embedding)
    results = await tei.read_vectors(request, body.input, body.input_type, body.dimensions)
    data = []
    for index, result in enumerate(results):
        vector = (
            F.normalize(result.output[: body.dimensions], dim=0)
            if body.dimensions
            else result.output
        )
        encoded = base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
        data.append(
            {
                "object": "embedding",
                "index": index,
                "embedding": encoded if body.encoding_format == "base64" else vector.tolist(),
            }
        )
    tokens = sum(result.tokens for result in results)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return as_json(
        {"object": "list", "data": data, "model": request.app.state.name, "usage": usage}
    )


@routes.post("/chat/completions")
async def chat(request: Request) -> Response:
    body, asking = await read_body(request, _Chat), _writer(request).asking
    if body.messages[-1].get("role") == "assistant":
        raise Rejected(
            422,
            "The last message is the assistant's own. End with a user's or a tool's.",
            "messages",
        )
    tools = None if body.tool_choice == "none" else body.tools
    prompts = [partial(asking.of_messages, body.messages, tools)]
    return await _answer(request, body, prompts, asking.chat_task or asking.task, is_chat=True)


@routes.post("/completions")
async def completions(request: Request) -> Response:
    body, asking = await read_body(request, _Completion), _writer(request).asking

    def tokenize(prompt: str | list[int]) -> Example:
        if isinstance(prompt, str):
            return asking.of_completion(prompt)
        if not all(0 <= token < asking.task.spec.needed_rows for token in prompt):
            raise BadRow("a token id is outside this model's vocabulary", "Send the text itself")
        return Example(0, np.array(prompt))

    prompts = [partial(tokenize, prompt) for prompt in tei.as_list(body.prompt)]
    return await _answer(request, body, prompts, asking.task, is_chat=False)


def _writer(request: Request) -> Writer:
    model = request.app.state.model
    if not isinstance(model, Writer):
        raise tei.wrong_route(request)
    return model


async def _answer(
    request: Request, body: _Generation, prompts: list[Any], task: Task, *, is_chat: bool
) -> Response:
    for name, harmless in _UNSUPPORTED.items():
        if getattr(body, name, None) not in (None, *harmless):
            raise Rejected(
                422, f"This server doesn't support that value of {name}. Leave it out.", name
            )
    count = min(body.n or 1, MAX_ANSWERS + 1)
    require_count(prompts * count, MAX_ANSWERS)
    decoding = Decoding(
        body.max_completion_tokens or body.max_tokens or MAX_NEW_TOKENS,
        body.temperature or 0.0,
        (body.top_p or 1.0) if body.temperature else 1.0,
        secrets.randbits(63) if body.seed is None else body.seed,
    )
    stops = list(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop or []))
    asked: list[Callable[[], Example]] = [prompt for prompt in prompts for _ in range(count)]
    works = [
        Writing(each, task, decoding, number, stops, bool(body.stream))
        for number, each in enumerate(asked)
    ]
    _writer(request).queue.put(works)
    reply = _Reply(request.app.state.name, is_chat, count)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(abandoning(request, works))
        for work in works:
            await work.receive()  # a prompt that can't be used is refused before any stream begins
        if not body.stream:
            return as_json(reply.whole([await work.receive() for work in works]))
        with_usage = bool((body.stream_options or {}).get("include_usage"))
        return StreamingResponse(
            _stream(stack.pop_all(), works, reply, with_usage), media_type="text/event-stream"
        )


async def _stream(
    stack: AsyncExitStack, works: list[Writing], reply: "_Reply", with_usage: bool
) -> AsyncIterator[str]:
    def line(content: dict[str, Any]) -> str:
        return f"data: {json.dumps(content)}\n\n"

    endings = []
    async with stack:
        try:
            for index, work in enumerate(works):
                yield line(reply.piece(index, {"role": "assistant", "content": ""}))
                while isinstance(event := await work.receive(), str):
                    yield line(reply.piece(index, {"content": event}))
                endings.append(event)
                yield line(reply.piece(index, _beside_the_text(event.answer), event.reason))
        except Rejected as rejection:
            yield line(rejection.for_openai())
            return
    if with_usage:
        yield line(reply.envelope([], is_piece=True) | {"usage": reply.usage(endings)})
    yield "data: [DONE]\n\n"


class _Reply:
    def __init__(self, model: str, is_chat: bool, answers_a_prompt: int) -> None:
        self._is_chat, self._answers_a_prompt = is_chat, answers_a_prompt
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._common = {"id": name, "created": int(time.time()), "model": model}

    def envelope(self, choices: list[dict[str, Any]], *, is_piece: bool) -> dict[str, Any]:
        kind = "chat.completion" + ".chunk" * is_piece if self._is_chat else "text_completion"
        return self._common | {"object": kind, "choices": choices}

    def piece(self, index: int, delta: dict[str, Any], reason: str | None = None) -> dict[str, Any]:
        content = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
        return self.envelope(
            [{"index": index, **content, "logprobs": None, "finish_reason": reason}], is_piece=True
        )

    def whole(self, endings: list[Ending]) -> dict[str, Any]:
        choices = []
        for index, ending in enumerate(endings):
            text = ending.answer["text"]
            message = {
                "role": "assistant",
                "content": text or (None if ending.reason == "tool_calls" else ""),
            }
            content = (
                {"message": message | _beside_the_text(ending.answer)}
                if self._is_chat
                else {"text": text}
            )
            choices.append(
                {"index": index, **content, "logprobs": None, "finish_reason": ending.reason}
            )
        return self.envelope(choices, is_piece=False) | {"usage": self.usage(endings)}

    def usage(self, endings: list[Ending]) -> dict[str, int]:
        read = sum(ending.prompt_tokens for ending in endings[:: self._answers_a_prompt])
        written = sum(ending.tokens for ending in endings)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _beside_the_text(answer: dict[str, Any]) -> dict[str, Any]:
    parts = {"reasoning_content": answer["reasoning"]} if "reasoning" in answer else {}
    for index, call in enumerate(answer.get("tool_calls", ())):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        name = secrets.token_hex(5)[:9]  # Mistral's templates insist on nine
        parts.setdefault("tool_calls", []).append(
            {"index": index, "id": name, "type": "function", "function": function}
        )
    return parts
