"""Runs a model's own image processor, for an image classifier or a vision-language model."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from torch import Tensor

from tunewell.data.cache import Cache
from tunewell.data.examples import Example
from tunewell.data.media.base import Dimensions, MediaFile
from tunewell.data.media.images import ranges
from tunewell.data.media.images.kind import IMAGES
from tunewell.data.media.references import digest_of
from tunewell.data.order import seed_of
from tunewell.errors import Refused, listed, nearest, require_extra
from tunewell.files import read_json, write_json
from tunewell.hardware.memory import Size
from tunewell.job.schema import Job
from tunewell.models import parts
from tunewell.models.loading.source import PROCESSOR_FILES
from tunewell.models.media.base import Inputs, Key, MediaProcessor, ModelFacts
from tunewell.models.size import WIDTHS_IN_A_LAYER

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_SIZE = 1024  # the default for a language model, whose tokens may grow with the image
STAND_IN_SIZE = (224, 224)
MIN_PATCH = 8
USUAL_PATCH = 16
_TEXT_INPUTS = ("input_ids", "attention_mask", "text_replacement_offsets")
_TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class ImageSettings:
    """How a job's images are prepared."""

    longest: int | None = None  # the limit for an image's longer side, in pixels
    arguments: dict[str, Any] = field(default_factory=dict)  # for transformers' image processor
    augments: bool = False
    pixel_ranges: dict[str, list[float]] = field(default_factory=dict)  # for more than 8 bits


@dataclass(frozen=True)
class Expansion:
    """The text and token ids into which a vision-language processor expands image tokens."""

    texts: list[str]  # the text that replaces each image's token
    ids: list[int]  # the token ids of all those texts


class ImageProcessor(MediaProcessor):
    """Decodes, shrinks and augments images, and gives them to transformers' processor."""

    kind = IMAGES

    def __init__(self, model: ModelFacts) -> None:
        super().__init__(model)
        self.settings = ImageSettings()
        self._is_classifier = model.tokenizer is None
        self._processor: Any = None
        self.expand = lru_cache(maxsize=4096)(self._expand)

    @classmethod
    def is_taken_by(cls, model: ModelFacts) -> bool:
        return has_vision_tower(model.meta_model) and bool(model.source.processor_folder)

    # Settings

    def configure(self, job: Job) -> None:
        """Read the job's image settings, and tell the model whether its vision tower trains."""
        data = job.data
        default_size = None if self._is_classifier else MAX_IMAGE_SIZE
        settings = ImageSettings(
            longest=data.max_image_size or default_size,
            arguments=data.image_args or {},
            augments=self._is_classifier and data.augment is not False,
            pixel_ranges=self._saved_pixel_ranges() | (data.pixel_ranges or {}),
        )
        if settings != self.settings:
            self._unload()
        self.settings = settings
        parts.set_vision_training(self.model.meta_model, bool(job.train.vision))

    def fit(self, job: Job, train: Cache) -> None:
        """Record in the job how its images of more than 8 bits are scaled, if it has any."""
        from tunewell.data.media.images import training_ranges

        given = job.data.pixel_ranges or {}
        found = training_ranges.find(train, given, self._saved_pixel_ranges())
        job.data.pixel_ranges = found or None
        self.configure(job)

    def save(self, folder: Path) -> None:
        """Write `data.image_args` into a folder's processor files, and the pixel ranges beside."""
        for name in PROCESSOR_FILES:
            if self.settings.arguments and (folder / name).is_file():
                saved = read_json(folder / name)
                # The first file is the image processor's own. The other has a section for it.
                own = saved if name == PROCESSOR_FILES[0] else saved.get("image_processor", {})
                own.update(self.settings.arguments)
                write_json(folder / name, saved)
        if self.settings.pixel_ranges:
            write_json(folder / ranges.FILE, self.settings.pixel_ranges)

    def _saved_pixel_ranges(self) -> dict[str, list[float]]:
        """Read the pixel ranges that an earlier run has saved with the model."""
        file = self.model.source.folder_with(ranges.FILE) / ranges.FILE
        with self.model.refusing("read"):
            return dict(read_json(file)) if file.is_file() else {}

    # Processing

    def load(self) -> None:
        """Load transformers' processor, and try it on a made-up image so that it fails early."""
        if self._processor is not None:
            return
        require_extra("images", "A job with images", "PIL")
        model = self.model
        fix = "Check data.image_args, and that its preprocessor_config.json is whole"
        try:
            with model.refusing("given images", fix):
                self._processor = load_processor(
                    model.source.processor_folder,
                    model.config,
                    with_text=not self._is_classifier,
                    trust_remote_code=model.trust_remote_code,
                )
                for_images = getattr(self._processor, "image_processor", self._processor)
                _set_arguments(for_images, self.settings.arguments)
                self.process(self.stand_in, (0, 0))
        except Refused:
            self._unload()
            raise

    def _unload(self) -> None:
        """Forget the processor and all that it has computed."""
        self._processor = None
        self.expand.cache_clear()
        for name in ("stand_in", "stand_in_inputs", "_image_ids"):
            vars(self).pop(name, None)

    def process(self, example: Example, key: Key) -> Inputs:
        from tunewell.data.media.images import decoding

        settings = self.settings
        seed, step = key
        images = [decoding.decode(file, settings.pixel_ranges) for file in example.media]
        images = [decoding.shrink(image, settings.longest) for image in images]
        if settings.augments and step:
            images = [decoding.augment(image, seed_of(seed, step, example.id)) for image in images]
        return {
            name: value
            for name, value in self._run_processor(images).items()
            if name not in _TEXT_INPUTS + _TYPE_INPUTS and isinstance(value, Tensor)
        }

    def _run_processor(self, images: list[Image]) -> Any:
        """Call transformers' processor on the images of one example."""
        self.load()
        if self._is_classifier:
            return self._processor(images=images, return_tensors="pt")
        return self._processor(
            text=[self.template_token * len(images)],
            images=[images],
            add_special_tokens=False,
            return_text_replacement_offsets=True,
            return_tensors="pt",
        )

    @cached_property
    def stand_in(self) -> Example:
        """An example with a made-up image, and with that image's tokens if the model reads text."""
        self.load()
        from tunewell.data.media.images import decoding

        content = decoding.made_up(STAND_IN_SIZE)
        file = MediaFile(IMAGES, content, digest_of(content))
        if self._is_classifier:
            return Example(0, np.zeros(1), media=(file,))
        ids = self.expand((self.fitted(STAND_IN_SIZE),)).ids
        return Example(-1, np.array(ids), media=(replace(file, end=len(ids)),))

    def positions(self, dimensions: Dimensions | None = None) -> int:
        """Count the patches of a dummy image. A classifier resizes every image to that many."""
        config = self.model.config
        patch = getattr(getattr(config, "vision_config", config), "patch_size", None)
        if not isinstance(patch, int) or patch < MIN_PATCH:
            patch = USUAL_PATCH  # The model's stages merge its patches, or it has none.
        return max(1, self.stand_in_inputs["pixel_values"].numel() // (3 * patch**2))

    # Vision-language models

    @cached_property
    def placeholder(self) -> str | None:
        tokenizer = self.model.tokenizer
        index = getattr(self.model.config, "image_token_id", None)
        if tokenizer is None or index is None or index >= len(tokenizer):
            return None
        return str(tokenizer.convert_ids_to_tokens(index))

    @property
    def template_token(self) -> str:
        """The token that a chat template writes for an image, which `expand` then replaces."""
        self.load()
        return str(getattr(self._processor, "image_token", None))

    @property
    def trains_tower(self) -> bool:
        return parts.trains_vision(self.model.meta_model)

    def fitted(self, size: Dimensions) -> Dimensions:
        """Return the width and height that an image has once it is shrunk to the job's limit."""
        from tunewell.data.media.images import decoding

        return decoding.fitted(size, self.settings.longest)

    def _expand(self, sizes: tuple[Dimensions, ...]) -> Expansion:
        """Work out the tokens of one row's images. They depend on the images' sizes alone."""
        from tunewell.data.media.images import decoding

        processed = self._run_processor([decoding.blank(size) for size in sizes])
        texts = [each["replacement"] for each in processed["text_replacement_offsets"][0]]
        return Expansion(texts, processed["input_ids"][0].tolist())

    def token_types(self, input_ids: Tensor) -> Inputs:
        return {
            name: torch.isin(input_ids, marked.to(input_ids.device)).long()
            for name, marked in self._image_ids.items()
        }

    @cached_property
    def _image_ids(self) -> Inputs:
        """Map each token-type input of the processor to the token ids that it marks."""
        from tunewell.data.media.images import decoding

        (file,) = self.stand_in.media
        processed = self._run_processor([decoding.decode(file)])
        ids = processed["input_ids"]
        return {
            name: ids[processed[name] > 0].unique() for name in _TYPE_INPUTS if name in processed
        }

    def with_tower(self, size: Size) -> Size:
        if self._is_classifier:
            return size
        config = getattr(self.model.config, "vision_config", self.model.config)
        width = getattr(config, "embed_dim", None) or getattr(config, "hidden_size", size.hidden)
        depth = getattr(config, "depth", None) or getattr(config, "num_hidden_layers", 1)
        layers = depth if self.trains_tower else 1  # A frozen tower frees each layer's activations.
        patches_per_token = self.positions() / len(self.stand_in)
        added = int(patches_per_token * WIDTHS_IN_A_LAYER * width * layers)
        return replace(size, widths=size.widths + added)


def has_vision_tower(model: Any) -> bool:
    """Return whether a model is a language model that includes its encoder for images."""
    return getattr(model.config, "vision_config", None) is not None and model.can_generate()


def load_processor(folder: Path | None, config: Any, *, with_text: bool, **options: Any) -> Any:
    """Load a classifier's image processor, or a vision-language model's whole processor.

    Where torchvision is installed, transformers prefers to resize with it, and it rounds
    differently. Pillow is asked for, so that a model's answers don't depend on what is installed.
    """
    images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", **options)
    if not with_text:
        return images
    options["image_processor"] = images
    usual: Any = transformers.PROCESSOR_MAPPING.get(type(config), None)
    takes_videos = usual and "video_processor" in usual.get_attributes()
    if not takes_videos:
        # The config is passed since an adapter's folder has none to tell the processor's class.
        return transformers.AutoProcessor.from_pretrained(folder, config=config, **options)

    # The processor's part for videos needs torchvision and is never used, so it gets an idle one.
    from transformers.video_processing_utils import BaseVideoProcessor

    class WithoutVideos(usual):
        def check_argument_for_proper_class(self, *_: Any) -> None:
            pass

    return WithoutVideos.from_pretrained(folder, video_processor=BaseVideoProcessor(), **options)


def _set_arguments(image_processor: Any, arguments: dict[str, Any]) -> None:
    """Apply `data.image_args` to transformers' image processor, and refuse any that it lacks."""
    if not arguments:
        return
    if hasattr(image_processor, "data_config"):
        raise Refused(
            "data.image_args: timm's models take their preprocessing from pretrained_cfg in their "
            "config.json. Remove the key."
        )
    known = sorted(image_processor.valid_kwargs.__annotations__)
    unknown = sorted(arguments.keys() - set(known))
    if unknown:
        name = unknown[0]
        raise Refused(
            f"data.image_args: the model's image processor has no setting {name}."
            f"{nearest(name, known)} Choose from {listed(known, 30)}."
        )
    # The values pass through the constructor, which brings sizes into their usual form.
    changed = type(image_processor).from_dict(image_processor.to_dict() | arguments)
    vars(image_processor).update({name: getattr(changed, name) for name in arguments})
