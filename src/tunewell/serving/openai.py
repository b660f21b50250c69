"""OpenAI's routes: models, chat, completions and embeddings."""

import base64
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import torch.nn.functional as F
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from tunewell.data.chat.messages import SPEAKERS
from tunewell.data.rows import folded
from tunewell.serving import tei
from tunewell.serving.generation_batcher import GenerationBatcher, GenerationResult, GenerationWork
from tunewell.serving.parameters import Chat, Completion, Embeddings, GenerationParameters
from tunewell.serving.prompts import Tokenized
from tunewell.serving.protocol import (
    MAX_COMPLETIONS,
    abandoning,
    as_json,
    batcher_of,
    read_body,
    report_changes,
    require_count,
    require_key,
)
from tunewell.serving.rejection import Rejected

routes = APIRouter(prefix="/v1")


@routes.get("/models")
async def models(request: Request) -> Response:
    require_key(request)
    state = request.app.state
    model = {"id": state.name, "object": "model", "created": state.started, "owned_by": "tunewell"}
    return as_json({"object": "list", "data": [model]})


@routes.post("/embeddings")
async def embeddings(request: Request) -> Response:
    body = await read_body(request, Embeddings)
    if not all(isinstance(text, str) for text in tei.as_list(body.input)):
        raise Rejected(
            422,
            "The input is token ids. OpenAI's clients make those with tiktoken, and they mean "
            "nothing to this model. Send texts: in LangChain's OpenAIEmbeddings, set "
            "check_embedding_ctx_length=False.",
            "input",
        )
    results, headers = await tei.read_vectors(request, body, body.input, body.input_type)
    data = []
    for index, result in enumerate(results):
        vector = result.output
        if body.dimensions:
            vector = F.normalize(vector[: body.dimensions], dim=0)
        encoded = base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
        data.append(
            {
                "object": "embedding",
                "index": index,
                "embedding": encoded if body.encoding_format == "base64" else vector.tolist(),
            }
        )
    tokens = sum(result.changes.tokens for result in results)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return as_json(
        {"object": "list", "data": data, "model": request.app.state.name, "usage": usage},
        headers=headers,
    )


@routes.post("/chat/completions")
async def chat(request: Request) -> Response:
    body = await read_body(request, Chat)
    if SPEAKERS.get(folded(body.messages[-1].get("role"))) == "assistant":
        raise Rejected(
            422,
            "The last message is the assistant's own. End with a user's or a tool's.",
            "messages",
        )
    tools = None if body.tool_choice == "none" else body.tools
    prompt = partial(
        batcher_of(request).prompts.of_messages,
        body.messages,
        tools,
        body.chat_template_kwargs,
    )
    return await _generate(request, body, [prompt])


@routes.post("/completions")
async def completions(request: Request) -> Response:
    body = await read_body(request, Completion)
    tokenize = batcher_of(request).prompts.of_completion
    return await _generate(
        request, body, [partial(tokenize, prompt) for prompt in tei.as_list(body.prompt)]
    )


async def _generate(
    request: Request, body: GenerationParameters, prompts: Sequence[Callable[[], Tokenized]]
) -> Response:
    """Generate a request's completions, and return them whole or as a stream.

    Each of `prompts` tokenizes one prompt, and is called on the model's thread.
    """
    count = min(body.n or 1, MAX_COMPLETIONS + 1)
    require_count(list(prompts) * count, MAX_COMPLETIONS)
    asked = [prompt for prompt in prompts for _ in range(count)]
    works = [GenerationWork(prompt, body, number) for number, prompt in enumerate(asked)]
    batcher: GenerationBatcher = batcher_of(request)
    batcher.queue.put(works)
    reply = _Reply(request.app.state.name, isinstance(body, Chat), count)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(abandoning(request, works))
        # A prompt that can't be used is refused here, before any stream begins.
        changes = [await work.receive() for work in works]
        headers = report_changes(changes[::count], body, batcher.asking.task.max_length)
        if not body.stream:
            return as_json(reply.whole([await work.receive() for work in works]), headers=headers)
        with_usage = bool((body.stream_options or {}).get("include_usage"))
        return StreamingResponse(
            _stream(stack.pop_all(), works, reply, with_usage),
            headers=headers,
            media_type="text/event-stream",
        )


async def _stream(
    stack: AsyncExitStack, works: list[GenerationWork], reply: "_Reply", with_usage: bool
) -> AsyncIterator[str]:
    """Yield the server-sent events of each completion in turn, and close `stack` at the end."""

    def line(content: dict[str, Any]) -> str:
        return f"data: {json.dumps(content)}\n\n"

    results = []
    async with stack:
        try:
            for index, work in enumerate(works):
                yield line(reply.piece(index, {"role": "assistant", "content": ""}))
                while isinstance(event := await work.receive(), str):
                    yield line(reply.piece(index, {"content": event}))
                results.append(event)
                yield line(
                    reply.piece(index, _reasoning_and_calls(event.response), event.finish_reason)
                )
        except Rejected as rejection:
            yield line(rejection.for_openai())
            return
    if with_usage:
        yield line(reply.envelope([], is_piece=True) | {"usage": reply.usage(results)})
    yield "data: [DONE]\n\n"


class _Reply:
    """Formats one request's results as OpenAI's chat or completions route does."""

    def __init__(self, model: str, is_chat: bool, completions_per_prompt: int) -> None:
        self._is_chat = is_chat
        self._completions_per_prompt = completions_per_prompt
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._common = {"id": name, "created": int(time.time()), "model": model}

    def envelope(self, choices: list[dict[str, Any]], *, is_piece: bool) -> dict[str, Any]:
        """Wrap choices in the fields that every response and every streamed chunk has."""
        kind = "text_completion"
        if self._is_chat:
            kind = "chat.completion.chunk" if is_piece else "chat.completion"
        return self._common | {"object": kind, "choices": choices}

    def piece(self, index: int, delta: dict[str, Any], reason: str | None = None) -> dict[str, Any]:
        """Format one streamed chunk of the completion number `index`."""
        content = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
        return self.envelope(
            [{"index": index, **content, "logprobs": None, "finish_reason": reason}], is_piece=True
        )

    def whole(self, results: list[GenerationResult]) -> dict[str, Any]:
        """Format the response to a request that isn't streamed."""
        choices = []
        for index, result in enumerate(results):
            text = result.response["text"]
            content: dict[str, Any] = {"text": text}
            if self._is_chat:
                has_only_calls = not text and result.finish_reason == "tool_calls"
                message = {"role": "assistant", "content": None if has_only_calls else text}
                content = {"message": message | _reasoning_and_calls(result.response)}
            choices.append(
                {"index": index, **content, "logprobs": None, "finish_reason": result.finish_reason}
            )
        return self.envelope(choices, is_piece=False) | {"usage": self.usage(results)}

    def usage(self, results: list[GenerationResult]) -> dict[str, int]:
        """Count a request's tokens. A prompt counts once, however many completions it has."""
        prompt_tokens = sum(
            result.prompt_tokens for result in results[:: self._completions_per_prompt]
        )
        completion_tokens = sum(result.completion_tokens for result in results)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }


def _reasoning_and_calls(response: dict[str, Any]) -> dict[str, Any]:
    """Return a response's reasoning and tool calls as fields of an OpenAI message."""
    parts = {"reasoning_content": response["reasoning"]} if "reasoning" in response else {}
    for index, call in enumerate(response.get("tool_calls", ())):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        name = secrets.token_hex(5)[:9]  # Mistral's templates insist on nine characters.
        parts.setdefault("tool_calls", []).append(
            {"index": index, "id": name, "type": "function", "function": function}
        )
    return parts
