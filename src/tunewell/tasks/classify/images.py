"""The `classify` task for rows whose input is an image."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tunewell.data.columns import Roles
from tunewell.errors import Refused
from tunewell.job.defaults import by_rows
from tunewell.job.schema import Job
from tunewell.models.heads import IMAGE_CLASSIFIER
from tunewell.models.loading import timm_models
from tunewell.tasks.classify.media import ClassifyMedia

if TYPE_CHECKING:
    from tunewell.models.spec import ModelSpec

LORA_RATE = 1e-4
# Adam moves each weight by about the learning rate in a step, whatever the weight's size. So the
# rate is this share of a typical weight, which is 15 times larger in ResNet than in DINOv2.
SHARE_OF_A_WEIGHT = 5e-4


class ClassifyImages(ClassifyMedia):
    """Trains an image classifier. The defaults suit vision transformers and convolutional nets."""

    head = IMAGE_CLASSIFIER

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        super().configure(job, spec, roles)
        if len(timm_models.head_names(spec.meta_model)) > 1:
            raise Refused(
                f"model: {spec.source.name} was distilled and has two heads, which tunewell can't "
                "give new labels. Choose its variant without distillation."
            )

    def default_epochs(self, rows: int) -> int:
        return by_rows(rows, {200: 10, 20_000: 3}, 2)

    def default_learning_rate(self, rows: int) -> float:
        if self.job.lora:
            return LORA_RATE
        from tunewell.models.weights import scale  # It imports torch.

        with self.spec.refusing("read"):
            weight = scale.typical_weight(self.spec.source.root.weights())
        return float(f"{SHARE_OF_A_WEIGHT * weight:.0e}")  # rounded to one digit
