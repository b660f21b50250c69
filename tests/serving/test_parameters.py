"""A parameter that would change the answer is never ignored."""

import json

import pytest
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params

from tunewell.serving import parameters
from tunewell.serving.parameters import Chat, Completion, Embeddings, Predict, Rerank, Vectors
from tunewell.serving.rejection import Rejected

REQUIRED = {
    Chat: {"messages": [{"role": "user", "content": "a"}]},
    Completion: {"prompt": "a"},
    Embeddings: {"input": "a"},
    Vectors: {"inputs": "a"},
    Predict: {"inputs": "a"},
    Rerank: {"query": "a", "texts": ["b"]},
}


def parse(shape, given):
    return parameters.parse(json.dumps(given | REQUIRED[shape]).encode(), shape)


@pytest.mark.parametrize("shape", REQUIRED)
def test_every_route_refuses_an_unknown_parameter_and_takes_a_harmless_one(shape):
    assert parse(shape, {"model": "any", "user": "me", "metadata": {"a": "b"}, "other": None})
    with pytest.raises(Rejected, match=r"parameter 'truncat'\. Did you mean truncate"):
        parse(shape, {"truncat": False})


@pytest.mark.parametrize(
    ("shape", "name", "neutral", "other"),
    [
        (Chat, "presence_penalty", 0.0, 0.5),
        (Chat, "logprobs", False, True),
        (Chat, "response_format", {"type": "text"}, {"type": "json_object"}),
        (Chat, "tool_choice", "auto", "required"),
        (Chat, "web_search_options", None, {}),
        (Chat, "add_generation_prompt", True, False),
        (Completion, "logprobs", None, 0),
        (Completion, "best_of", 1, 2),
        (Completion, "tools", [], [{"name": "a"}]),
        (Completion, "chat_template_kwargs", {}, {"enable_thinking": False}),
        (Rerank, "top_n", None, 1),
    ],
)
def test_an_unsupported_parameter_is_taken_only_at_its_neutral_value(shape, name, neutral, other):
    assert parse(shape, {name: neutral})
    with pytest.raises(Rejected, match=name) as caught:
        parse(shape, {name: other})
    assert caught.value.parameter == name


@pytest.mark.parametrize(
    ("shape", "of_openai"),
    [
        (Chat, chat_create_params.CompletionCreateParamsBase),
        (Completion, completion_create_params.CompletionCreateParamsBase),
        (Embeddings, embedding_create_params.EmbeddingCreateParams),
    ],
)
def test_a_client_may_send_all_of_openais_parameters_as_null(shape, of_openai):
    assert parse(shape, dict.fromkeys(of_openai.__annotations__))
