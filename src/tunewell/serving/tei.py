"""The routes of Text Embeddings Inference, for classifiers, taggers, rerankers and embedders."""

from typing import Annotated, Any, Literal

import torch.nn.functional as F
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, StrictInt

from tunewell.errors import quoted
from tunewell.serving.protocol import Rejected, as_json, read_body, require_count
from tunewell.serving.reader import Input, Reader, Result

routes = APIRouter()
Texts = str | Annotated[list[StrictInt], Field(min_length=1)] | list[str | list[StrictInt]]
_OneOrPair = Annotated[list[str], Field(min_length=1, max_length=2)]


class _Truncating(BaseModel):
    truncate: bool | None = None  # absent: it is, as by `predict`
    truncation_direction: Literal["Right", "right"] = "Right"


class _Predict(_Truncating):
    inputs: str | _OneOrPair | list[_OneOrPair]
    raw_scores: bool = False


class _Rerank(_Truncating):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False


class _Vectors(_Truncating):
    inputs: Texts
    normalize: bool = True
    prompt_name: str | None = None
    dimensions: int | None = Field(None, ge=1)


@routes.post("/predict")
async def predict(request: Request) -> Response:
    body, reader = await read_body(request, _Predict), _reader(request, "pooled", "tokens")
    given: Any = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    is_batch = not given or isinstance(given[0], list)
    inputs = [_cells(reader, texts) for texts in (given if is_batch else [given])]
    require_count(inputs)
    results = _checked(await reader.read(request, inputs), body)
    predictions = [_predictions(reader, result, body.raw_scores) for result in results]
    return as_json(predictions if is_batch else predictions[0])


@routes.post("/rerank")
async def rerank(request: Request) -> Response:
    body, reader = await read_body(request, _Rerank), _reader(request, "pooled", "embedding")
    require_count(body.texts)
    if reader.sides:  # an embedder, by its cosines
        inputs: list[Input] = [{reader.sides["passage"]: text} for text in body.texts]
        query, *others = _checked(
            await reader.read(request, [{reader.role: body.query}, *inputs]), body
        )
        scores = [float(F.cosine_similarity(query.output, other.output, dim=0)) for other in others]
    else:
        targets = reader.task.targets
        if len(targets.names) > 2:
            raise Rejected(
                422,
                f"A reranker gives one score, and this model has {len(targets.names)} labels. "
                "Use /predict.",
            )
        inputs = [_cells(reader, [body.query, text]) for text in body.texts]
        results = _checked(await reader.read(request, inputs), body)
        scores = [_scores(reader, result, body.raw_scores)[-1] for result in results]
    ranks = [
        {"index": index, "score": score} | ({"text": text} if body.return_text else {})
        for index, (text, score) in enumerate(zip(body.texts, scores, strict=True))
    ]
    return as_json(
        [ranks[index] for index in sorted(range(len(scores)), key=lambda index: -scores[index])]
    )


@routes.post("/embed")
async def vectors(request: Request) -> Response:
    body = await read_body(request, _Vectors)
    results = _checked(
        await read_vectors(request, body.inputs, body.prompt_name, body.dimensions), body
    )
    cut = [result.output[: body.dimensions] for result in results]
    return as_json(
        [(F.normalize(vector, dim=0) if body.normalize else vector).tolist() for vector in cut]
    )


async def read_vectors(
    request: Request, texts: Texts, side: str | None, dimensions: int | None
) -> list[Result]:
    reader = _reader(request, "embedding")
    roles: dict[str | None, str | None] = {
        None: reader.role,
        "document": reader.sides.get("passage"),
    }
    roles.update(reader.sides.items())
    role = roles.get(side)
    if role is None:
        raise Rejected(422, f"There is no prompt {quoted(side)}. Give query or passage.")
    require_count(as_list(texts))
    results = await reader.read(request, [{role: text} for text in as_list(texts)])
    if (dimensions or 0) > len(results[0].output):
        raise Rejected(
            422,
            f"The model has only {len(results[0].output)} dimensions. Ask for no more.",
            "dimensions",
        )
    return results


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


def _reader(request: Request, *outputs: str) -> Reader:
    if request.app.state.head.output not in outputs:
        raise wrong_route(request)
    reader: Reader = request.app.state.model
    return reader


def _cells(reader: Reader, texts: list[str]) -> Input:
    if len(texts) == 2 and not reader.takes_pairs:
        raise Rejected(
            422,
            'A list of two is a pair, which this model does not read. A batch is [["a"], ["b"]].',
        )
    if len(texts) == 1 and reader.needs_pairs:
        raise Rejected(
            422, 'The model was trained on pairs. Give ["first", "second"], or use /rerank.'
        )
    return dict(zip((reader.role, "text_pair"), texts, strict=False))


def _checked(results: list[Result], body: _Truncating) -> list[Result]:
    if body.truncate is False and any(result.is_cut for result in results):
        raise Rejected(
            413, "An input is longer than the model reads. Shorten it, or set truncate to true."
        )
    return results


def _scores(reader: Reader, result: Result, raw: bool) -> list[float]:
    kind, logits = reader.task.targets.kind, result.output
    if not raw and kind != "number":
        logits = logits.softmax(0) if kind == "single" else logits.sigmoid()
    return list(logits.tolist())


def _predictions(reader: Reader, result: Result, raw: bool) -> list[dict[str, Any]]:
    """Each label with its score, the highest first; or a tagger's entities, in the text's order."""
    prediction = result.prediction
    if "entities" in prediction:
        return [entity | {"score": entity["confidence"]} for entity in prediction["entities"]]
    pairs = sorted(
        zip(reader.task.targets.names, _scores(reader, result, raw), strict=True),
        key=lambda pair: -pair[1],
    )
    if "label" not in prediction and "labels" not in prediction:
        return [prediction | {"label": label, "score": score} for label, score in pairs]
    given = prediction.get("labels", [prediction.get("label")])
    return [{"label": label, "score": score, "predicted": label in given} for label, score in pairs]
