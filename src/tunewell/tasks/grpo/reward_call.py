"""Calls a reward function once and checks its result, in the training or the reward process."""

import asyncio
import inspect
import itertools
import math
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Set
from types import SimpleNamespace
from typing import Any, TypedDict

import numpy as np

from tunewell.errors import Refused, plural, quoted
from tunewell.job import code
from tunewell.tasks.grpo import timeout
from tunewell.tasks.grpo.reward_process import ProcessDied

RETURN_A_LIST = "Return a list with a number or None for each completion"
_event_loops: list[asyncio.AbstractEventLoop] = []
_loaded: dict[str, Callable[..., Any]] = {}  # by reference


class Fault(Exception):
    """What a reward did wrong.

    Args:
        cause: The rest of a sentence whose subject is the reward.
        fix: A sentence without its full stop.
        answer: The position of the completion that it went wrong on, if that is known.
    """

    def __init__(self, cause: str, fix: str = "Correct it", answer: int | None = None) -> None:
        super().__init__(cause, fix, answer)
        self.cause = cause
        self.fix = fix
        self.answer = answer


class Outcome(TypedDict, total=False):
    """The result of a call, in a form that JSON can carry from another process."""

    rewards: list[float]  # NaN where the reward doesn't apply
    logged: list[tuple[str, float]]  # what it gave to `log_metric`
    fault: tuple[Any, ...]  # the arguments of a `Fault`, in place of the other two


def call(function: Callable[..., Any], arguments: dict[str, Any], state: dict[str, int]) -> Outcome:
    """Call a reward as TRL does, with those of the `arguments` that it takes."""
    logged: list[tuple[str, float]] = []
    count = len(arguments["completions"])
    arguments = arguments | {
        "trainer_state": SimpleNamespace(**state),
        "log_metric": lambda name, value: logged.append((str(name), float(value))),
        "log_extra": lambda column, values: None,
    }
    try:
        result = function(**_accepted(function, arguments))
        if inspect.isawaitable(result) or isinstance(result, AsyncIterable):
            result = _run(_awaited(result))
        # A generator's code runs only here, so this too is within the deadline and the `try`.
        return {"rewards": read_rewards(result, count), "logged": logged}
    except Fault as fault:
        return {"fault": fault.args}
    except ProcessDied as death:
        return {"fault": (str(death),)}
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return {"fault": (f"failed ({code.describe_error(error)})",)}


def load_from_file(reference: str) -> str | None:
    """Execute a reward's file in this process. Return the refusal if that fails."""
    try:
        _loaded[reference] = code.load(reference, "grpo.rewards")
    except Refused as refusal:
        return str(refusal)
    return None


def call_from_file(reference: str, arguments: dict[str, Any], state: dict[str, int]) -> Outcome:
    """Call a reward function that `load_from_file` has loaded, and return its rewards or fault.

    The function gets those of the `arguments` that it takes, and `state` as TRL's `trainer_state`.
    """
    return call(_loaded[reference], arguments, state)


def _accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Return those of the keyword arguments that the function takes."""
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


async def _awaited(result: Any) -> Any:
    """Await an async reward's result, and collect it into a list if it is an async generator."""
    while inspect.isawaitable(result):
        result = await result
    if isinstance(result, AsyncIterable):
        return [value async for value in result]
    return result


def _run(coroutine: Awaitable[Any]) -> Any:
    """Run a coroutine to its end, in this thread if possible, where a signal can interrupt it."""
    # One loop serves all calls, since a client's connections belong to their loop.
    if not _event_loops or _event_loops[-1].is_running():  # a call that hung still has that one
        _event_loops.append(asyncio.new_event_loop())
    loop = _event_loops[-1]
    task = asyncio.ensure_future(coroutine, loop=loop)
    task.add_done_callback(lambda _: loop.stop())

    def finish() -> Any:
        # An earlier call that was interrupted may have left a request to stop in the loop.
        while not task.done():
            loop.run_forever()
        return task.result()

    try:
        if _has_running_loop():  # as a notebook has
            return timeout.call_in_thread(finish)
        return finish()
    finally:
        loop.call_soon_threadsafe(task.cancel)


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def read_rewards(result: Any, count: int) -> list[float]:
    """Return a reward for each of `count` completions, with NaN for None, or raise `Fault`."""
    if isinstance(result, Mapping):
        fix = f"{RETURN_A_LIST}, and give other metrics to log_metric"
        raise Fault(f"returned a dict, {quoted(result)},", fix)
    if isinstance(result, Set):
        raise Fault(f"returned a set, which has no order, {quoted(result)},", RETURN_A_LIST)
    shape = getattr(result, "shape", None)
    if shape is not None:  # a tensor, an array or a table
        if tuple(shape) not in ((count,), (count, 1)):
            cause = f"returned the shape {list(shape)} for {plural(count, 'completion')}"
            raise Fault(cause, "Return one number for each")
        result = result.tolist() if hasattr(result, "tolist") else np.asarray(result).tolist()
    if isinstance(result, str | bytes | bytearray) or not isinstance(result, Iterable):
        raise Fault(f"returned {quoted(result)}", RETURN_A_LIST)

    # A generator may be endless.
    values = result if isinstance(result, list) else list(itertools.islice(result, count + 1))
    if len(values) != count:
        amount = plural(len(values), "reward")
        if len(values) > count and values is not result:
            amount = f"more than {plural(count, 'reward')}"
        raise Fault(f"returned {amount} for {plural(count, 'completion')}", "Return one for each")
    return [_read_reward(value, answer) for answer, value in enumerate(values)]


def _read_reward(given: Any, answer: int) -> float:
    """Convert one value that a reward has returned to a float, with NaN for None."""
    value = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(value, list) and len(value) == 1:  # a row of a model with one output
        value = value[0]
    if value is None:
        return math.nan
    if inspect.iscoroutine(value):
        raise Fault("returned coroutines", "Await them, as with asyncio.gather", answer)
    # `float` alone would also read a text such as "1", which is likelier an answer than a score.
    if not hasattr(value, "__float__"):
        raise Fault(f"returned {quoted(given)} as a reward", RETURN_A_LIST, answer)
    number = float(value)
    if not math.isfinite(number):
        raise Fault(f"returned {number}", "Return None where it doesn't apply", answer)
    return number
