"""The routes of Text Embeddings Inference, for classifiers, taggers, rerankers and embedders."""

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
from tunewell.serving.protocol import abandoning, as_json, read_body, report_changes, require_count
from tunewell.serving.rejection import Rejected

routes = APIRouter()
Headers = dict[str, str]


@routes.post("/predict")
async def predict(request: Request) -> Response:
    body, batcher = (
        await read_body(request, Predict),
        _prediction_batcher(request, "pooled", "tokens"),
    )
    if body.raw_scores and batcher.task.head.output == "tokens":
        raise Rejected(422, "A tagger's entities have no raw scores. Leave raw_scores out.")
    given: Any = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    is_batch = not given or isinstance(given[0], list)
    inputs = [_cells(batcher, texts) for texts in (given if is_batch else [given])]
    require_count(inputs)
    results, headers = await _read(request, inputs, body)
    predictions = [_predictions(batcher, result, body.raw_scores) for result in results]
    return as_json(predictions if is_batch else predictions[0], headers=headers)


@routes.post("/rerank")
async def rerank(request: Request) -> Response:
    body, batcher = (
        await read_body(request, Rerank),
        _prediction_batcher(request, "pooled", "embedding"),
    )
    require_count(body.texts)
    if batcher.sides:  # an embedder, by its cosines
        inputs: list[Input] = [{batcher.sides["passage"]: text} for text in body.texts]
        results, headers = await _read(request, [{batcher.role: body.query}, *inputs], body)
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
        inputs = [_cells(batcher, [body.query, text]) for text in body.texts]
        results, headers = await _read(request, inputs, body)
        scores = [_scores(batcher, result, body.raw_scores)[-1] for result in results]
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
    batcher = _prediction_batcher(request, "embedding")
    roles: dict[str | None, str | None] = {
        None: batcher.role,
        "document": batcher.sides.get("passage"),
    }
    roles.update(batcher.sides.items())
    role = roles.get(side)
    if role is None:
        raise Rejected(422, f"There is no prompt {quoted(side)}. Give query or passage.")
    require_count(as_list(texts))
    results, headers = await _read(request, [{role: text} for text in as_list(texts)], body)
    if (body.dimensions or 0) > len(results[0].output):
        raise Rejected(
            422,
            f"The model has only {len(results[0].output)} dimensions. Ask for no more.",
            "dimensions",
        )
    return results, headers


def as_list(texts: Any) -> list[Any]:
    """A list of numbers is one text's token ids."""
    return [texts] if isinstance(texts, str) or (texts and isinstance(texts[0], int)) else texts


def wrong_route(request: Request) -> Rejected:
    head = request.app.state.head
    route = {"vocabulary": "/v1/chat/completions", "embedding": "/v1/embeddings"}.get(
        head.output, "/predict"
    )
    return Rejected(
        422, f"The model is {head.title}, which {request.url.path} is not for. Use {route}."
    )


def _prediction_batcher(request: Request, *outputs: str) -> PredictionBatcher:
    if request.app.state.head.output not in outputs:
        raise wrong_route(request)
    batcher: PredictionBatcher = request.app.state.model
    return batcher


def _cells(batcher: PredictionBatcher, texts: list[str]) -> Input:
    if len(texts) == 2 and not batcher.takes_pairs:
        raise Rejected(
            422,
            'A list of two is a pair, which this model does not read. A batch is [["a"], ["b"]].',
        )
    if len(texts) == 1 and batcher.needs_pairs:
        raise Rejected(
            422, 'The model was trained on pairs. Give ["first", "second"], or use /rerank.'
        )
    return dict(zip((batcher.role, "text_pair"), texts, strict=False))


async def _read(
    request: Request, inputs: list[Input], body: Parameters
) -> tuple[list[PredictionResult], Headers]:
    """Runs the model on the inputs. Returns their results, and the header with any warnings."""
    batcher: PredictionBatcher = request.app.state.model
    works = [PredictionWork(cells) for cells in inputs]
    batcher.queue.put(works)
    async with abandoning(request, works):
        results = [await work.receive() for work in works]
    changes = [result.changes for result in results]
    return results, report_changes(changes, body, batcher.task.max_length)


def _scores(batcher: PredictionBatcher, result: PredictionResult, raw: bool) -> list[float]:
    kind, logits = batcher.task.targets.kind, result.output
    if not raw and kind != "number":
        logits = logits.softmax(0) if kind == "single" else logits.sigmoid()
    return list(logits.tolist())


def _predictions(
    batcher: PredictionBatcher, result: PredictionResult, raw: bool
) -> list[dict[str, Any]]:
    """Each label with its score, the highest first; or a tagger's entities, in the text's order."""
    prediction = result.prediction
    if "entities" in prediction:
        return [entity | {"score": entity["confidence"]} for entity in prediction["entities"]]
    pairs = sorted(
        zip(batcher.task.targets.names, _scores(batcher, result, raw), strict=True),
        key=lambda pair: -pair[1],
    )
    if "label" not in prediction and "labels" not in prediction:
        return [prediction | {"label": label, "score": score} for label, score in pairs]
    given = prediction.get("labels", [prediction.get("label")])
    return [{"label": label, "score": score, "predicted": label in given} for label, score in pairs]
