"""Finds out whether the Hub answers, and downloads its data sets as Arrow files."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar

from tunewell.console import say
from tunewell.data.sources.splits import choose_split
from tunewell.errors import Refused, first_line, require_extra
from tunewell.job.schema import Source

SECONDS_BESIDE_A_COPY = 2  # How long to wait for the Hub if there is a cached copy to use.
SECONDS_WITHOUT_A_COPY = 20
SECONDS_REMEMBERED = 60
WAITS = 3  # A rate-limited request is retried this many times.
USUAL_WAIT_SECONDS = 10
MAX_WAIT_SECONDS = 600
RATE_LIMIT_ADVICE = (
    "The Hub limits the rate of requests. Try again later; HF_TOKEN raises the limit"
)
Result = TypeVar("Result")


class _Ping:
    """One request to the Hub, made in the background."""

    def __init__(self, endpoint: str) -> None:
        from huggingface_hub import get_session  # a slow import, which must not count as waiting

        self.started = time.monotonic()
        self.answered = False
        self.thread = threading.Thread(target=self._ask, args=[get_session, endpoint], daemon=True)
        self.thread.start()

    def _ask(self, get_session: Callable[[], Any], endpoint: str) -> None:
        with suppress(Exception):  # the HTTP client's errors are of many kinds
            get_session().head(endpoint, timeout=SECONDS_WITHOUT_A_COPY)
            self.answered = True


_pings: dict[str, _Ping] = {}  # by endpoint


def answers(seconds: float = SECONDS_BESIDE_A_COPY) -> bool:
    """Return whether the Hugging Face Hub responds within `seconds` of the first recent ping.

    Without a network, the Hub's own clients would wait for long, and try again.
    """
    from huggingface_hub import constants

    ping = _pings.get(constants.ENDPOINT)
    if ping is None or time.monotonic() - ping.started > SECONDS_REMEMBERED:
        ping = _pings[constants.ENDPOINT] = _Ping(constants.ENDPOINT)
    ping.thread.join(ping.started + seconds - time.monotonic())
    return ping.answered


def patiently(
    request: Callable[[], Result], before_wait: Callable[[float], None] | None = None
) -> Result:
    """Call `request` and return its result, waiting and retrying if the Hub rate-limits it."""
    for _ in range(WAITS):
        try:
            return request()
        except Exception as error:  # the libraries wrap the HTTP client's errors in their own
            seconds = wait_asked(error)
            if seconds is None or seconds > MAX_WAIT_SECONDS:
                raise
        if before_wait:
            before_wait(seconds)
        say(f"The Hub asks us to wait {seconds:.0f} s.")
        time.sleep(seconds)
    return request()


def wait_asked(error: BaseException) -> float | None:
    """Return the seconds that the Hub's error asks us to wait, or None for any other error."""
    from huggingface_hub.utils import parse_ratelimit_headers

    response = getattr(error, "response", None)
    if response is None:
        return wait_asked(error.__cause__) if error.__cause__ else None
    retry_after = response.headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        return int(retry_after)
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    if response.status_code != 429:
        return None
    limit = parse_ratelimit_headers(response.headers)
    return limit.reset_in_seconds if limit else USUAL_WAIT_SECONDS


def download(name: str, source: Source, split: str) -> list[Path]:
    """Fetch a Hub data set, or find it in the cache, and return one split's Arrow files."""
    require_extra("datasets", f"There is no file {name}. Reading it as a data set on the Hub")
    import datasets

    try:
        splits = None if answers() else _load_offline(datasets, name, source)
        if splits is None and not answers(SECONDS_WITHOUT_A_COPY):
            raise ConnectionError("it does not answer")
        splits = splits or patiently(
            lambda: datasets.load_dataset(name, source.config, revision=source.revision)
        )
    except Exception as error:  # the library raises many kinds, its HTTP client's among them
        if wait_asked(error) is not None:
            raise Refused(f"The data set {name} was not downloaded. {RATE_LIMIT_ADVICE}.") from None
        raise Refused(
            f"There is no file {name}, and the Hub gave no such data set ({first_line(error)}). "
            "Check the name, the source's config key and the network; a private set needs HF_TOKEN."
        ) from None
    chosen = choose_split(name, [str(key) for key in splits], source.split, split)
    return [Path(file["filename"]) for file in splits[chosen].cache_files]


def _load_offline(datasets: Any, name: str, source: Source) -> Any:
    """Load a data set from the cache alone, or return None."""
    from huggingface_hub import constants

    before = datasets.config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE = True
    try:
        return datasets.load_dataset(name, source.config, revision=source.revision)
    except ConnectionError:
        return None
    finally:
        datasets.config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE = before
