"""Data sets on the Hub, fetched by the `datasets` library into its own cache of Arrow files."""

from pathlib import Path

from tunewell.data.splits import choose_split
from tunewell.errors import Refused, first_line
from tunewell.job.schema import Source


def download(name: str, source: Source, split: str) -> list[Path]:
    try:
        import datasets
    except ImportError:
        raise Refused(
            f"There is no file {name}. To read it as a data set on the Hub, install tunewell's "
            "`datasets` extra: pip install '.[datasets]' in the checkout."
        ) from None
    try:
        splits = datasets.load_dataset(name, source.config, revision=source.revision)
    except Exception as error:  # the library raises many kinds, its HTTP client's among them
        raise Refused(
            f"There is no file {name}, and the Hub gave no such data set ({first_line(error)}). "
            "Check the name, the source's config key and the network; a private set needs HF_TOKEN."
        ) from None
    chosen = choose_split(name, [str(key) for key in splits], source.split, split)
    return [Path(file["filename"]) for file in splits[chosen].cache_files]
