"""Whether the Hub answers, and its data sets, which `datasets` keeps as Arrow files."""

import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunewell.data.splits import choose_split
from tunewell.errors import Refused, first_line, require_extra
from tunewell.job.schema import Source

SECONDS_BESIDE_A_COPY = 2  # that the Hub has to answer when there is a cached copy to fall back on
SECONDS_WITHOUT_A_COPY = 20
SECONDS_REMEMBERED = 60
_asked: dict[str, tuple[float, threading.Thread, threading.Event]] = {}


def answers(seconds: float = SECONDS_BESIDE_A_COPY) -> bool:
    """Within that long of being first asked. The Hub's clients would wait, and try again."""
    from huggingface_hub import constants, get_session

    def ask(answered: threading.Event) -> None:
        with suppress(Exception):  # the HTTP client's errors are of many kinds
            get_session().head(constants.ENDPOINT, timeout=SECONDS_WITHOUT_A_COPY)
            answered.set()

    now, earlier = time.monotonic(), _asked.get(constants.ENDPOINT)
    if earlier is None or now - earlier[0] > SECONDS_REMEMBERED:
        answered = threading.Event()
        earlier = now, threading.Thread(target=ask, args=[answered], daemon=True), answered
        _asked[constants.ENDPOINT] = earlier
        earlier[1].start()
    since, asking, answered = earlier
    asking.join(since + seconds - now)
    return answered.is_set()


def download(name: str, source: Source, split: str) -> list[Path]:
    require_extra("datasets", f"There is no file {name}. Reading it as a data set on the Hub")
    import datasets

    try:
        splits = None if answers() else _cached(datasets, name, source)
        if splits is None and not answers(SECONDS_WITHOUT_A_COPY):
            raise ConnectionError("it does not answer")
        splits = splits or datasets.load_dataset(name, source.config, revision=source.revision)
    except Exception as error:  # the library raises many kinds, its HTTP client's among them
        raise Refused(
            f"There is no file {name}, and the Hub gave no such data set ({first_line(error)}). "
            "Check the name, the source's config key and the network; a private set needs HF_TOKEN."
        ) from None
    chosen = choose_split(name, [str(key) for key in splits], source.split, split)
    return [Path(file["filename"]) for file in splits[chosen].cache_files]


def _cached(datasets: Any, name: str, source: Source) -> Any:
    from huggingface_hub import constants

    before = datasets.config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE = True
    try:
        return datasets.load_dataset(name, source.config, revision=source.revision)
    except ConnectionError:
        return None
    finally:
        datasets.config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE = before
