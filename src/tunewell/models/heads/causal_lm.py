"""The head that predicts each next token, of decoders and of encoder-decoders."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from tunewell.errors import Refused
from tunewell.models.heads import auto_classes
from tunewell.models.heads.base import Head, new_poolers
from tunewell.models.heads.card_code import CardCode, Usage

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.job.schema import Job
    from tunewell.models.batch import Batch
    from tunewell.models.heads.protocols import NetworkView, Probe, SpecView
    from tunewell.models.loading.source import ModelSource

SEQ_TO_SEQ_CLASS = "AutoModelForSeq2SeqLM"


class CausalLM(Head):
    """Gives logits of the whole vocabulary for each token that the `loss_mask` selects."""

    title = "a language model"
    auto_class_name = "AutoModelForCausalLM"
    class_endings = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MarianMTModel")
    task_types = ("CAUSAL_LM", "SEQ_2_SEQ_LM")
    pipeline_tag = "text-generation"
    token_field = "loss_mask"
    token_field_default = 1
    column_topics = ("generation",)
    is_generative = True
    scores_vocabulary = True
    default_max_length = 2048
    fast_paths = ("chunked-logits",)
    onnx_outputs = ()
    routes = ("/v1/chat/completions", "/v1/completions")
    page_view = "chat"

    def job_keys(self, *, reads_labels: bool, has_predictions: bool) -> list[str]:
        keys = ["data.source_language", "data.target_language"]
        if has_predictions:
            keys += ["eval.samples", "eval.turns", "eval.beams"]
        return keys

    def task_type(self, is_encoder_decoder: bool) -> str:
        return "SEQ_2_SEQ_LM" if is_encoder_decoder else "CAUSAL_LM"

    def auto_class_name_for(self, task_type: str) -> str:
        return SEQ_TO_SEQ_CLASS if task_type == "SEQ_2_SEQ_LM" else self.auto_class_name

    def auto_class(self, source: ModelSource, config: Any, task_type: str) -> Any:
        """Return the class that loads the model whole, with any towers for images and sound.

        An adapter that was trained on the text part alone gets the class of that part.
        """
        import transformers

        if task_type == "CAUSAL_LM" and _is_saved_with_towers(config):
            has_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            if not has_text_class or not _is_adapter_of_text_part(source):
                return transformers.AutoModelForImageTextToText
        return super().auto_class(source, config, task_type)

    def is_named_in(self, config: Any) -> bool:
        if super().is_named_in(config):
            return True
        # A few classes have other names.
        auto_class = self.auto_class_name_for(self.task_type(config.is_encoder_decoder))
        return auto_classes.model_class_name(auto_class, config) in (config.architectures or ())

    def can_score_untuned(self, spec: SpecView, labels: list[str]) -> bool:
        return True

    def check_model(self, spec: SpecView) -> None:
        name = spec.source.name
        fix = "Choose a language model, such as HuggingFaceTB/SmolLM2-135M"
        if not spec.is_decoder and not spec.config.is_encoder_decoder:
            raise Refused(
                f"model: {name} is an encoder, which can't write text. {fix}; "
                "for a classifier, name the label in data.columns; to adapt it to these texts, "
                "set task=mlm."
            )
        if spec.tokenizer.eos_token is None:
            raise Refused(
                f"model: the tokenizer of {name} has no end token, so it could not learn to "
                f"stop. {fix}."
            )

    def fresh_weights(self, model: Any) -> set[str]:
        return set()  # a language model with a random output layer would be no use

    def trained_in_full(self, model: Any, new: set[str]) -> list[str]:
        return sorted(new_poolers(new))

    def forward(self, network: NetworkView, batch: Batch) -> Tensor:
        """Return the logits, [supervised tokens, vocabulary]."""
        return network.next_token_logits(batch).float()

    def outputs(self, network: NetworkView, batch: Batch) -> Tensor:
        return network.segment_losses(batch)

    def probe(self, network: NetworkView, batch: Batch) -> Tensor:
        return network.token_loss(batch)

    def probe_for(self, job: Job) -> Probe:
        # A loss on preferences weighs each text differently, for which the fast paths have
        # another backward pass than for a plain sum.
        if job.train.beta:
            return _weighted_loss
        return partial(_smoothed_loss, job.train.label_smoothing or 0.0)

    def usage(self, card: CardCode, job: Job, facts: Mapping[str, Any]) -> Usage:
        return Usage(_generation_code(card, job))

    def hub_tag(self, facts: Mapping[str, Any]) -> str:
        return "image-text-to-text" if "images" in facts else self.pipeline_tag

    def pipeline_task(self, config: Mapping[str, Any]) -> str | None:
        return None if config.get("is_encoder_decoder") else self.pipeline_tag


def _smoothed_loss(smoothing: float, network: NetworkView, batch: Batch) -> Tensor:
    return network.token_loss(batch, smoothing)


def _weighted_loss(network: NetworkView, batch: Batch) -> Tensor:
    """Return the sum of the segments' losses, each with a weight of its own."""
    import torch

    losses = network.segment_losses(batch)
    return (losses * torch.arange(1, len(losses) + 1, device=losses.device)).sum()


def _is_saved_with_towers(config: Any) -> bool:
    """Return whether the model was saved as a multimodal class other than its causal LM class."""
    if config.get_text_config() is config:
        return False
    multimodal = auto_classes.model_class_name(auto_classes.MULTIMODAL, config)
    if multimodal in (None, auto_classes.model_class_name(CausalLM.auto_class_name, config)):
        return False
    return not config.architectures or multimodal in config.architectures


def _is_adapter_of_text_part(source: ModelSource) -> bool:
    """Return whether an adapter was trained on a multimodal model's text part alone."""
    from tunewell.models.weights import shards

    if not source.base:
        return False
    return not any("language_model" in key for key in shards.Tensors(source.weight_files()))


def _generation_code(card: CardCode, job: Job) -> list[str]:
    """Return the card's lines that load the model and generate one answer."""
    lines = card.load()
    if card.is_adapter:
        lines.append(
            f"model.generation_config = {card.imported('transformers', 'GenerationConfig')}"
            ".from_pretrained(path)"
        )
    is_encoder_decoder = card.auto_class == SEQ_TO_SEQ_CLASS
    reader = "processor" if card.sees_images else "tokenizer"
    lines.append(f"{reader} = {card.loads(f'Auto{reader.capitalize()}')}")
    if {"text", "input_ids"} & set(job.data.columns.roles()) or not card.has_template:
        lines.append(f'inputs = {reader}(text="Your text", return_tensors="pt")')
    else:
        content = '"Your question"'
        if card.sees_images:
            lines.append(
                'content = [{"type": "image", "path": "your-image.jpg"}, '
                '{"type": "text", "text": "Your question"}]'
            )
            content = "content"
        lines.append(f'messages = [{{"role": "user", "content": {content}}}]')
        template = f"{reader}.apply_chat_template(messages, add_generation_prompt=True"
        if is_encoder_decoder:
            lines.append(f"text = {template}, tokenize=False)")
            lines.append('inputs = tokenizer(text, return_tensors="pt")')
        else:
            lines.append(
                f'inputs = {template}, tokenize=True, return_dict=True, return_tensors="pt")'
            )
    answer = "output[0]" if is_encoder_decoder else 'output[0, inputs["input_ids"].shape[1] :]'
    return [
        *lines,
        "output = model.generate(**inputs, do_sample=False, max_new_tokens=256)",
        f"result = {reader}.decode({answer}, skip_special_tokens=True)",
    ]


LANGUAGE_MODEL = CausalLM()
