"""The head that finds an answer in a context, by scoring each token as its start and as its end."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tunewell.models.heads.base import Head

if TYPE_CHECKING:
    from torch import Tensor


def answer(model: Any, tokenizer: Any, question: str, context: str) -> dict[str, Any]:
    """Return the likeliest answer among all overlapping windows of the context."""
    import torch

    length = getattr(model.config, "window_length", 384)
    room = length - len(tokenizer(question, "-")["input_ids"]) + 1
    windows = tokenizer(
        question,
        context,
        max_length=length,
        truncation="only_second",
        stride=min(128, room // 2),
        return_overflowing_tokens=True,
    )
    # For each window: a score, the log-sum-exp of all its scores, and a result.
    spans = []
    refusals = []
    for index, window in enumerate(windows.encodings):
        names = [name for name in tokenizer.model_input_names if name in windows]
        inputs = {name: torch.tensor([windows[name][index]], device=model.device) for name in names}
        with torch.no_grad():
            output = model(**inputs)
        logits = torch.cat([output.start_logits, output.end_logits]).float().cpu()  # [2, tokens]
        places = [
            place
            for place, (start, end) in enumerate(window.offsets)
            if window.sequence_ids[place] == 1 and context[start:end].strip()
        ]
        total = logits[:, [0, *places]].logsumexp(1).sum()
        scores = logits[0, places, None] + logits[1, None, places]  # [first token, last token]
        distances = torch.tensor(places) - torch.tensor(places)[:, None]
        longest = getattr(model.config, "max_answer_tokens", 30)
        scores[(distances < 0) | (distances >= longest)] = -torch.inf
        first, last = divmod(int(scores.argmax()), len(places))
        start, end = window.offsets[places[first]][0], window.offsets[places[last]][1]
        text = context[start:end].strip()
        start = context.index(text, start)
        spans.append(
            (scores.max(), total, {"text": text, "start": start, "end": start + len(text)})
        )
        # The first token stands for "this window has no answer".
        refusals.append((logits[:, 0].sum(), total, {"text": "", "start": None, "end": None}))
    best = max(spans, key=lambda scored: scored[0])
    refusal = min(refusals, key=lambda scored: scored[0])
    if getattr(model.config, "abstains", False) and refusal[0] > best[0]:
        best = refusal
    score, total, result = best
    return result | {"confidence": float((score - total).exp())}


class QuestionAnswering(Head):
    """Gives two logits for each token: that the answer starts there, and that it ends there."""

    title = "a question answering model"
    auto_class_name = "AutoModelForQuestionAnswering"
    class_endings = ("ForQuestionAnswering",)
    task_types = ("QUESTION_ANS",)
    pipeline_tag = "question-answering"
    default_max_length = 384  # with which most published models were trained
    # Whether it has learned to give no answer, its longest answer, and its windows' length.
    settings = ("abstains", "max_answer_tokens", "window_length")
    onnx_outputs = ("start_logits", "end_logits")
    standalone = staticmethod(answer)  # transformers has no pipeline for this task any more

    def adjust_config(self, config: Any, tokenizer: Any) -> None:
        # transformers sizes this head by `num_labels`, which a base model may have set for another.
        config.num_labels = 2

    def read_output(self, output: Any) -> Tensor:
        import torch

        return torch.stack([output.start_logits, output.end_logits], dim=-1)


QUESTION_ANSWERER = QuestionAnswering()
