"""The head that finds an answer in a context, by scoring each token as its start and as its end."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tunewell.errors import Refused
from tunewell.models.heads.base import Head

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.heads.protocols import SpecView


def answer(model: Any, tokenizer: Any, question: str, context: str) -> dict[str, Any]:
    """Return the likeliest answer among all overlapping windows of the context."""
    import torch

    pair = tokenizer(question.strip(), context, return_offsets_mapping=True, verbose=False)
    sides = pair.sequence_ids()
    special, in_question, in_context = (
        [index for index, side in enumerate(sides) if side == wanted] for wanted in (None, 0, 1)
    )
    room = getattr(model.config, "window_length", 384) - len(special)
    # A long question is cut, so that a long context gets half of each window.
    in_question = in_question[: max(room // 2, room - len(in_context))]
    room -= len(in_question)
    overlap = min(128, room // 2)
    # For each window: a score, the log-sum-exp of all its scores, and a result.
    spans: list[tuple] = []
    refusals: list[tuple] = []
    for begin in range(0, max(1, len(in_context) - overlap), room - overlap):
        window = sorted(special + in_question + in_context[begin : begin + room])
        inputs = {
            name: torch.tensor([[pair[name][index] for index in window]], device=model.device)
            for name in tokenizer.model_input_names
            if name in pair
        }
        offsets = [pair["offset_mapping"][index] for index in window]
        with torch.no_grad():
            output = model(**inputs)
        logits = torch.cat([output.start_logits, output.end_logits]).float().cpu()  # [2, tokens]
        places = [
            place
            for place, (start, end) in enumerate(offsets)
            if sides[window[place]] == 1 and context[start:end].strip()
        ]
        if not places:  # The window holds only white space.
            continue
        total = logits[:, [0, *places]].logsumexp(1).sum()
        scores = logits[0, places, None] + logits[1, None, places]  # [first token, last token]
        distances = torch.tensor(places) - torch.tensor(places)[:, None]
        longest = getattr(model.config, "max_answer_tokens", 30)
        scores[(distances < 0) | (distances >= longest)] = -torch.inf
        first, last = divmod(int(scores.argmax()), len(places))
        start = offsets[places[first]][0]
        end = offsets[places[last]][1]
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

    def check_model(self, spec: SpecView) -> None:
        import transformers

        can_generate = type(spec.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        reads_both_ways = not spec.is_decoder or spec.config.model_type == "xlnet"
        if can_generate and not reads_both_ways and not self.is_named_in(spec.config):
            raise Refused(
                f"model: {spec.source.name} is a language model that reads from left to right, so "
                "it is not suited to marking an answer in a context. Choose an encoder, such as "
                "distilbert/distilbert-base-cased. To have this model write the answers, set "
                "task=sft, with the answers' texts as data.columns.response."
            )

    def adjust_config(self, config: Any, tokenizer: Any) -> None:
        # transformers sizes this head by `num_labels`, which a base model may have set for another.
        config.num_labels = 2

    def freeze_fixed_weights(self, model: Any) -> None:
        """Freeze the biases that shift all tokens' logits alike, which the softmax ignores.

        Their gradient is only rounding, and Adam would scale that up to whole steps that differ
        from one machine to the next.
        """
        last_layer = getattr(model.config, "num_hidden_layers", 0) - 1
        last_norm = f".layer.{last_layer}.output.LayerNorm.bias"  # as BERT's family names it
        for name, weight in model.named_parameters():
            if name.endswith(last_norm) or ("qa_outputs" in name and name.endswith(".bias")):
                weight.requires_grad_(False)

    def read_output(self, output: Any) -> Tensor:
        import torch

        return torch.stack([output.start_logits, output.end_logits], dim=-1)


QUESTION_ANSWERER = QuestionAnswering()
