"""A model's own image processor, and the threads that run it ahead of the step."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from tunewell.data.examples import Example
from tunewell.data.media.base import MediaFile
from tunewell.data.media.images import decoding
from tunewell.data.media.images.kind import IMAGES
from tunewell.data.media.references import digest_of
from tunewell.data.order import seed_of
from tunewell.errors import Refused, listed, nearest

if TYPE_CHECKING:
    from tunewell.models.spec import ImageSettings

Inputs = dict[str, Tensor]  # for the model's `forward`: `pixel_values`, and whatever goes with them
Key = tuple[int, int]  # the seed and the step, which is 0 outside training
_TEXT_INPUTS = ("input_ids", "attention_mask", "text_replacement_offsets")
_TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids")


def load_processor(folder: Path | None, config: Any, *, with_text: bool, **options: Any) -> Any:
    """Loads a classifier's image processor, or a vision-language model's whole processor.

    Where torchvision is installed, transformers prefers to resize with it, which rounds otherwise.
    Pillow is asked for, so that a model's answers don't depend on what is installed.
    """
    images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", **options)
    if not with_text:
        return images
    options["image_processor"] = images
    usual: Any = transformers.PROCESSOR_MAPPING.get(type(config), None)
    takes_videos = usual and "video_processor" in usual.get_attributes()
    if not takes_videos:  # an adapter's folder has no config to tell the processor's class
        return transformers.AutoProcessor.from_pretrained(folder, config=config, **options)

    # Its part for videos needs torchvision and is never used, so it gets an idle stand-in.
    from transformers.video_processing_utils import BaseVideoProcessor

    class WithoutVideos(usual):
        def check_argument_for_proper_class(self, *_: Any) -> None:
            pass

    return WithoutVideos.from_pretrained(folder, video_processor=BaseVideoProcessor(), **options)


@dataclass(frozen=True)
class Expansion:
    """What a vision-language model's processor makes of the token that stands for an image."""

    texts: list[str]  # for each image
    ids: list[int]  # of them all


class ImageProcessor:
    def __init__(self, processor: Any, settings: "ImageSettings") -> None:
        self._processor, self._settings = processor, settings
        self.token: str | None = getattr(processor, "image_token", None)
        self._reads_text = hasattr(processor, "tokenizer")
        _set_arguments(getattr(processor, "image_processor", processor), settings.arguments)
        self._threads = ThreadPoolExecutor(max(2, min(8, torch.get_num_threads())), "images")
        self._started: dict[tuple[Any, ...], Future[Inputs]] = {}
        self.expand = lru_cache(maxsize=4096)(self._expand)

    def read_ahead(self, examples: list[Example], key: Key = (0, 0)) -> None:
        """Starts on the images that `inputs` will be asked for."""
        for name in [name for name in self._started if name[0] < key[1] - 1]:  # never asked for
            self._started.pop(name).cancel()
        for example in examples:
            name = _name(example, key)
            if example.media and name not in self._started:
                self._started[name] = self._threads.submit(self._load, example, key)

    def inputs(self, examples: list[Example], key: Key = (0, 0)) -> Inputs:
        """The examples' images as one batch, on the CPU."""
        self.read_ahead(examples, key)
        names = [_name(example, key) for example in examples if example.media]
        loaded = {name: self._started.pop(name).result() for name in dict.fromkeys(names)}
        rows = [loaded[name] for name in names]
        return {name: _join([row[name] for row in rows]) for name in rows[0]} if rows else {}

    def _load(self, example: Example, key: Key) -> Inputs:
        images = [decoding.decode(each, self._settings.pixel_ranges) for each in example.media]
        images = [decoding.shrink(image, self._settings.longest) for image in images]
        if self._settings.augments and key[1]:
            images = [decoding.augment(image, seed_of(*key, example.id)) for image in images]
        processed = self._process(images)
        return {
            name: value
            for name, value in processed.items()
            if name not in _TEXT_INPUTS + _TYPE_INPUTS and isinstance(value, Tensor)
        }

    def _process(self, images: list[Image.Image]) -> Any:
        if not self._reads_text:
            return self._processor(images=images, return_tensors="pt")
        return self._processor(
            text=[str(self.token) * len(images)],
            images=[images],
            add_special_tokens=False,
            return_text_replacement_offsets=True,
            return_tensors="pt",
        )

    def fitted(self, size: decoding.Size) -> decoding.Size:
        return decoding.fitted(size, self._settings.longest)

    def _expand(self, sizes: tuple[decoding.Size, ...]) -> Expansion:
        """For one row's images. Their tokens depend on their sizes alone."""
        processed = self._process([Image.new("RGB", size) for size in sizes])
        texts = [each["replacement"] for each in processed["text_replacement_offsets"][0]]
        return Expansion(texts, processed["input_ids"][0].tolist())

    @cached_property
    def stand_in(self) -> Example:
        """A made-up image, with its tokens if the model reads any."""
        size = (224, 224)
        content = decoding.made_up(size)
        picture = MediaFile(IMAGES, content, digest_of(content))
        if not self._reads_text:
            return Example(0, np.zeros(1), media=(picture,))
        ids = self.expand((self.fitted(size),)).ids
        return Example(-1, np.array(ids), media=(replace(picture, end=len(ids)),))

    def token_types(self, input_ids: Tensor) -> Inputs:
        """Tells the model which tokens are an image's, if its processor does."""
        return {
            name: torch.isin(input_ids, marked.to(input_ids.device)).long()
            for name, marked in self._marked_ids.items()
        }

    @cached_property
    def _marked_ids(self) -> Inputs:
        processed = self._process([decoding.decode(self.stand_in.media[0])])
        ids = processed["input_ids"]
        return {n: ids[processed[n] > 0].unique() for n in _TYPE_INPUTS if n in processed}


def _name(example: Example, key: Key) -> tuple[Any, ...]:
    return key[1], example.id, *(picture.digest for picture in example.media)


def _set_arguments(image_processor: Any, arguments: dict[str, Any]) -> None:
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
    # Through its constructor, which brings sizes into their usual form.
    changed = type(image_processor).from_dict(image_processor.to_dict() | arguments)
    vars(image_processor).update({name: getattr(changed, name) for name in arguments})


def _join(parts: Sequence[Tensor]) -> Tensor:
    """End to end. Examples may have more tiles than others, which processors pad with zeros."""
    shape = np.max([part.shape for part in parts], 0)
    joined, start = parts[0].new_zeros(sum(map(len, parts)), *shape[1:]), 0
    for part in parts:
        joined[start:][tuple(map(slice, part.shape))] = part
        start += len(part)
    return joined
