"""The head that gives logits for a whole image."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tunewell.data.media.images.kind import IMAGES
from tunewell.models.heads.card_code import CardCode
from tunewell.models.heads.media_classification import MediaClassification

if TYPE_CHECKING:
    from tunewell.job.schema import Job
    from tunewell.models.heads.protocols import SpecView


class ImageClassification(MediaClassification):
    """A classifier whose input is one image."""

    title = "an image classifier"
    auto_class_name = "AutoModelForImageClassification"
    class_endings = ("ForImageClassification", "ForImageClassificationWithTeacher")
    task_types = ("IMAGE_CLS",)
    pipeline_tag = "image-classification"
    media = IMAGES
    requirements = ("pillow",)
    page_view = "image"

    def claims(self, config: Any) -> bool:
        """Return whether transformers classifies images with this kind of model, and no texts."""
        from transformers.models.auto import modeling_auto as names

        for_images = config.model_type in names.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
        for_texts = config.model_type in names.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
        return for_images and not for_texts

    def unsupported(self, spec: SpecView) -> str:
        return (
            f"{spec.source.name} can't be an image classifier. Choose a model such as "
            "facebook/dinov2-small; or, to have a vision-language model write each label, "
            "set task=sft."
        )

    def _example_call(self, card: CardCode, job: Job) -> tuple[list[str], list[str]]:
        # Pillow resizes as in training, and torchvision doesn't.
        processor = card.loads("AutoImageProcessor", 'path, backend="pil"')
        *loading, last = card.pipeline("classifier", processor="image_processor=images")
        return [*loading, f"images = {processor}", last], ['"your-image.jpg"']


IMAGE_CLASSIFIER = ImageClassification()
