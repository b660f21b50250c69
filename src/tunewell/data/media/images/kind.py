"""Images as a kind of media."""

from typing import Any

from tunewell.data.media.base import Dimensions, Media, MediaFile, Source
from tunewell.data.media.images import ranges


class Images(Media):
    """Still images. Pillow, which is an extra, is imported when the first one is decoded."""

    role = "image"
    noun = "image"
    one = "an image"
    plural = "images"
    endings = (
        ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm",
        ".pgm", ".heic", ".heif",
    )  # fmt: skip
    mime_type = "image/jpeg"
    model_advice = (
        "Choose a vision-language model that has its processor's files, such as "
        "HuggingFaceTB/SmolVLM-256M-Instruct"
    )
    signatures = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"II*\0", b"MM\0*")
    column_words = ("img", "photo", "picture")
    part_types = ("image", "image_url", "input_image")
    job_keys = (
        "data.max_image_size", "data.image_args", "data.pixel_ranges", "data.augment",
        "train.vision",
    )  # fmt: skip
    saved_files = (ranges.FILE,)

    def inspect(self, source: Source, title: str) -> Dimensions:
        """Decode an image, and return its width and height once it has been turned upright."""
        from tunewell.data.media.images import decoding

        return decoding.upright_size(source, title)

    def preview(self, file: MediaFile) -> str:
        """Return a thumbnail of an image as a data URL."""
        from tunewell.data.media.images import decoding

        return decoding.thumbnail(file)

    def is_object(self, value: Any) -> bool:
        return hasattr(value, "getbands")

    def encode_object(self, value: Any) -> bytes:
        from tunewell.data.media.images import decoding

        return decoding.encode(value)


IMAGES = Images()
