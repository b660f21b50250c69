"""The routes of Text Embeddings Inference (TEI), for the models that don't generate."""

from typing import Any

import torch.nn.functional as F
from fastapi import APIRouter, Request, Response

from tunewell.errors import quoted
from tunewell.serving.parameters import Embeddings, Parameters, Predict, Rerank, Texts, Vectors
from tunewell.serving.prediction_batcher import (
    Input,
    PredictionBatcher,
    PredictionResult,
    PredictionWork,
)
from tunewell.serving.protocol import (
    abandoning,
    as_json,
    batcher_of,
    read_body,
    report_changes,
    require_count,
)
from tunewell.serving.rejection import Rejected

routes = APIRouter()
Headers = dict[str, str]


@routes.post("/predict")
async def predict(request: Request) -> Response:
    """Answer one input or a batch. An input is a text, a pair, or an object of texts by role."""
    body = await read_body(request, Predict)
    batcher: PredictionBatcher = batcher_of(request)
    head = batcher.task.head
    if body.raw_scores and not head.scores_labels:
        raise Rejected(422, f"{head.title.capitalize()} has no raw scores. Leave raw_scores out.")
    given: Any = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    is_batch = isinstance(given, list) and not (given and isinstance(given[0], str))
    inputs = [batcher.input_of(texts) for texts in (given if is_batch else [given])]
    require_count(inputs)
    results, headers = await _predict(request, inputs, body)
    predictions = [batcher.format(result, raw=body.raw_scores) for result in results]
    return as_json(predictions if is_batch else predictions[0], headers=headers)


@routes.post("/rerank")
async def rerank(request: Request) -> Response:
    """Score each text against the query, and return them with the best first."""
    body = await read_body(request, Rerank)
    batcher: PredictionBatcher = batcher_of(request)
    require_count(body.texts)
    if batcher.sides:  # An embedder ranks by cosine similarity.
        inputs: list[Input] = [{batcher.sides["passage"]: text} for text in body.texts]
        results, headers = await _predict(request, [{batcher.roles[0]: body.query}, *inputs], body)
        query, *others = results
        scores = [float(F.cosine_similarity(query.output, other.output, dim=0)) for other in others]
    else:
        targets = batcher.task.targets
        if len(targets.names) > 2:
            raise Rejected(
                422,
                f"A reranker gives one score, and this model has {len(targets.names)} labels. "
                "Use /predict.",
            )
        inputs = [batcher.input_of([body.query, text]) for text in body.texts]
        results, headers = await _predict(request, inputs, body)
        scores = [batcher.label_scores(result, raw=body.raw_scores)[-1] for result in results]
    ranks = [
        {"index": index, "score": score} | ({"text": text} if body.return_text else {})
        for index, (text, score) in enumerate(zip(body.texts, scores, strict=True))
    ]
    order = sorted(range(len(scores)), key=lambda index: -scores[index])
    return as_json([ranks[index] for index in order], headers=headers)


@routes.post("/embed")
async def vectors(request: Request) -> Response:
    body = await read_body(request, Vectors)
    results, headers = await read_vectors(request, body, body.inputs, body.prompt_name)
    cut = [result.output[: body.dimensions] for result in results]
    return as_json(
        [(F.normalize(vector, dim=0) if body.normalize else vector).tolist() for vector in cut],
        headers=headers,
    )


async def read_vectors(
    request: Request, body: Vectors | Embeddings, texts: Texts, side: str | None
) -> tuple[list[PredictionResult], Headers]:
    """Return the embeddings of texts, read as queries or as the `side` that is given."""
    batcher: PredictionBatcher = batcher_of(request)
    roles: dict[str | None, str | None] = {
        None: batcher.roles[0],
        "document": batcher.sides.get("passage"),
    }
    roles.update(batcher.sides.items())
    role = roles.get(side)
    if role is None:
        raise Rejected(422, f"There is no prompt {quoted(side)}. Give query or passage.")
    require_count(as_list(texts))
    results, headers = await _predict(request, [{role: text} for text in as_list(texts)], body)
    if (body.dimensions or 0) > len(results[0].output):
        raise Rejected(
            422,
            f"The model has only {len(results[0].output)} dimensions. Ask for no more.",
            "dimensions",
        )
    return results, headers


def as_list(texts: Any) -> list[Any]:
    """Return a parameter's one or many texts as a list. A list of numbers is one text's ids."""
    return [texts] if isinstance(texts, str) or (texts and isinstance(texts[0], int)) else texts


async def _predict(
    request: Request, inputs: list[Input], body: Parameters
) -> tuple[list[PredictionResult], Headers]:
    """Run the model on the inputs. Return their results, and the header with any warnings."""
    batcher: PredictionBatcher = request.app.state.model
    works = [PredictionWork(cells) for cells in inputs]
    batcher.queue.put(works)
    async with abandoning(request, works):
        results = [await work.receive() for work in works]
    changes = [result.changes for result in results]
    return results, report_changes(changes, body, batcher.task.max_length)
