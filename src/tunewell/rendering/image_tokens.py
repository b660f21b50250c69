"""Gives the images of a conversation their tokens, as the model's own processor would."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.data.media.base import MediaFile
from tunewell.data.media.images.kind import IMAGES
from tunewell.data.rows import BadRow, Chunk
from tunewell.errors import Refused, first_line, plural
from tunewell.rendering.loss_masks import Masked, Text
from tunewell.rendering.templates.render import ANOTHER
from tunewell.rendering.templates.replies import Span

if TYPE_CHECKING:
    from tunewell.models.spec import ModelSpec


class ImageTokens:
    """Expands each image's token in a rendered conversation, and finds where the images end."""

    def __init__(self, spec: ModelSpec) -> None:
        from tunewell.models.media.image_processor import ImageProcessor  # which imports torch

        assert isinstance(spec.media, ImageProcessor)
        self._processor = spec.media
        self._feature_id = getattr(spec.config, "image_token_id", None)  # which a feature replaces
        if self._feature_id not in self._processor.stand_in.tokens.tolist():
            raise Refused(
                f"model: {spec.source.name} takes images in another way than as tokens, which "
                "tunewell can't train. Choose another, such as HuggingFaceTB/SmolVLM-256M-Instruct."
            )
        self.token = self._processor.template_token  # which a template writes for an image
        self._feature_token = str(self._processor.placeholder)

    def expand(self, texts: list[Text], images: list[Any], chunk: Chunk) -> list[Text]:
        """Check a row's images and write their tokens into its texts, or raise `BadRow`.

        A text that ends before the conversation does gets only the first images.
        """
        places = max(text.text.count(self.token) for text in texts)
        if places != len(images):
            cause = f"the text has {self.token} {plural(places, 'time')}"
            fix = ANOTHER if places < len(images) else "Remove it where it is meant as text"
            raise BadRow(f"{cause}, for {plural(len(images), 'image')}", fix)
        pictures, sizes = zip(*(IMAGES.check(image, chunk) for image in images), strict=True)
        try:
            expansions = self._processor.expand(tuple(map(self._processor.fitted, sizes))).texts
        except ValueError as error:  # such as for a very narrow one
            cause = f"the model's processor refuses the image ({first_line(error)})"
            raise BadRow(cause, "Replace it") from None
        return [self._expand(text, list(pictures), expansions) for text in texts]

    def _expand(self, text: Text, pictures: list[MediaFile], expansions: list[str]) -> Text:
        """Replace each image's token in one text by its expansion, and shift the learned spans.

        Each image's `end` is set to the number of feature tokens so far. `place` later turns that
        into a position.
        """
        expanded, *later = text.text.split(self.token)
        spans = text.spans or []
        between_images = []
        placed = []
        features = 0
        start = 0
        for picture, expansion, piece in zip(pictures, expansions, later, strict=False):
            at = len(expanded)
            growth = len(expansion) - len(self.token)
            spans = [(a + growth, b + growth) if a > at else (a, b) for a, b in spans]
            between_images.append((start, at))
            start = at + len(expansion)
            expanded += expansion + piece
            features += expansion.count(self._feature_token)
            placed.append(replace(picture, end=features))
        if text.spans is None:  # Every token is learned, except those of images.
            spans = _not_empty([*between_images, (start, len(expanded))])
        question = "\x1f".join([text.question, *(str(picture.digest) for picture in pictures)])
        return Text(expanded, spans, question, placed)

    def place(self, pictures: list[MediaFile], tokens: np.ndarray) -> tuple[MediaFile, ...]:
        """Return the images that lie wholly within the tokens, each with its end position."""
        features = np.flatnonzero(tokens == self._feature_id)
        whole = [picture for picture in pictures if picture.end <= len(features)]
        return tuple(replace(picture, end=int(features[picture.end - 1]) + 1) for picture in whole)


def up_to_last_target(kept: Masked) -> Masked:
    """Cut off the tokens after the last learned one. They may be the first part of an image."""
    return kept.first(int(np.flatnonzero(kept.loss_mask).max(initial=-1)) + 1)


def _not_empty(spans: list[Span]) -> list[Span]:
    return [(start, end) for start, end in spans if start < end]
