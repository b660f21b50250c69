"""The head that gives one vector for a text, saved as sentence-transformers loads it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tunewell.models.heads.base import Head
from tunewell.models.heads.card_code import CardCode, Usage
from tunewell.models.loading.sentence_files import has_sentence_modules

if TYPE_CHECKING:
    from pathlib import Path

    from torch import Tensor

    from tunewell.job.schema import Job
    from tunewell.models.batch import Batch
    from tunewell.models.heads.protocols import NetworkView, SpecView
    from tunewell.models.loading.source import ModelSource
    from tunewell.models.sentences import SentenceHead


class Embedding(Head):
    """Pools the tokens within the `pooling_mask`. The model's own pooler is never used."""

    title = "an embedding model"
    auto_class_name = "AutoModel"
    class_endings = ()  # it is known by the files of sentence-transformers
    task_types = ("FEATURE_EXTRACTION",)
    pipeline_tag = "sentence-similarity"
    token_field = "pooling_mask"
    token_field_default = 1
    column_topics = ("retrieval",)
    output_name = "embedding"
    library = "sentence-transformers"
    onnx_outputs = ("sentence_embedding",)
    routes = ("/v1/embeddings", "/embed", "/rerank")
    page_view = "vectors"

    def auto_class(self, source: ModelSource, config: Any, task_type: str) -> Any:
        import transformers

        if "t5" in config.model_type:
            return transformers.AutoModelForTextEncoding  # its encoder alone
        return super().auto_class(source, config, task_type)

    def is_evident_in(self, source: ModelSource, config: Any) -> bool:
        return has_sentence_modules(source)

    def can_score_untuned(self, spec: SpecView, labels: list[str]) -> bool:
        return True

    def own_weights(self, model: Any) -> set[str]:
        return set()

    def needed_to_predict(self, missing: set[str]) -> set[str]:
        return self.needed_in_adapter(missing)

    def freeze_fixed_weights(self, model: Any) -> None:
        if getattr(model, "pooler", None) is not None:
            model.pooler.requires_grad_(False)

    def trained_in_full(self, model: Any, new: set[str]) -> list[str]:
        return []

    def build_pooling(self, spec: SpecView) -> SentenceHead:
        from tunewell.models.sentences import SentenceHead

        return SentenceHead(spec.sentences)

    def read_output(self, output: Any) -> Tensor:
        hidden: Tensor = output[0]
        return hidden

    def forward(self, network: NetworkView, batch: Batch) -> Tensor:
        """Return the vectors, [segments, width]."""
        assert network.sentence_head is not None
        hidden = network.token_outputs(batch, self.read_output)
        vectors: Tensor = network.sentence_head(hidden, batch)
        return vectors

    def outputs(self, network: NetworkView, batch: Batch) -> Tensor:
        return self.forward(network, batch)

    def probe(self, network: NetworkView, batch: Batch) -> Tensor:
        import torch

        values = torch.nn.functional.normalize(self.forward(network, batch), dim=-1).flatten()
        weights = torch.arange(len(values), device=values.device).cos()  # a different one for each
        return (values * weights).sum()

    def usage(self, card: CardCode, job: Job, facts: Mapping[str, Any]) -> Usage:
        loader = card.imported("sentence_transformers", "SentenceTransformer")
        return Usage(
            [
                *card.options(),
                f"model = {loader}(path, model_kwargs=options{card.trust})",
                *card.casts(),
                'query = model.encode_query("Your question")',
                'passage = model.encode_document("Your text")',
                "result = model.similarity(query, passage)",
            ]
        )

    def onnx_inputs(self, spec: SpecView) -> list[str]:
        """Ask for the `pooling_mask` if the model leaves its prompt out of the pooling."""
        modules = spec.sentences
        if any(modules.prefixes()) and not modules.pooling.get("include_prompt", True):
            return ["pooling_mask"]
        return []

    def onnx_forward(
        self, model: Any, pooling: SentenceHead | None, inputs: dict[str, Tensor]
    ) -> Tensor:
        assert pooling is not None
        pooling_mask = inputs.pop("pooling_mask", 1)
        hidden = self.read_output(model(**inputs))
        return pooling.pool_padded(hidden, inputs["attention_mask"] * pooling_mask)

    def lowers_case(self, spec: SpecView) -> bool:
        return spec.sentences.lower_case

    def write_onnx_settings(self, folder: Path, spec: SpecView) -> None:
        spec.sentences.write_settings(folder)


EMBEDDER = Embedding()
