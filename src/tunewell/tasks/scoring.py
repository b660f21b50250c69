"""Calls a job's rewards on sampled answers, and names the function and the row if one fails."""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from tunewell.data.conversations import Conversation
from tunewell.errors import BadReward, plural, quoted
from tunewell.job import code
from tunewell.job.schema import Job
from tunewell.job.values import BUILT_IN_REWARD, seconds_of
from tunewell.tasks import built_in_rewards, deadline
from tunewell.tasks.reward_model import RewardModel
from tunewell.tasks.rollouts import Group


class _Fault(Exception):
    """What a reward did wrong, as the rest of a sentence. `answer` is its place, if it is known."""

    def __init__(self, cause: str, fix: str = "Correct it", answer: int | None = None) -> None:
        self.cause, self.fix, self.answer = cause, fix, answer


def names_of(rewards: list[str]) -> list[str]:
    """Under which each is logged."""
    names: list[str] = []
    for reward in rewards:
        built_in = BUILT_IN_REWARD.fullmatch(reward)
        name = built_in[1] if built_in else Path(code.name_of(reward)).name
        names.append(f"{name}_{len(names) + 1}" if name in names else name)
    return names


class Scorer:
    def __init__(self, job: Job, columns: list[str], earlier: "Scorer | None" = None) -> None:
        """Executes the user's files. `columns` are those that any row has beside its prompt.

        The reward models of an `earlier` one, for other rows, are shared.
        """
        assert job.grpo is not None
        self._settings, self._columns = job.grpo, columns
        self.names = names_of(job.grpo.rewards)
        self._models: dict[str, RewardModel] = earlier._models if earlier else {}
        self._functions = [self._build(reward, job) for reward in job.grpo.rewards]
        self._logged: dict[str, list[float]] = defaultdict(list)

    def _build(self, reward: str, job: Job) -> Callable[..., Any]:
        built_in = BUILT_IN_REWARD.fullmatch(reward)
        if built_in:
            name, argument = built_in.groups()
            return built_in_rewards.build(
                name, argument, self._columns, self._settings.max_new_tokens
            )
        if code.is_reference(reward):
            function: Callable[..., Any] = code.load(reward, "grpo.rewards")
            return function
        if reward not in self._models:
            self._models[reward] = RewardModel(reward, job.trust_remote_code)
        return self._models[reward]

    def score(
        self, groups: list[Group], step: int, steps: int, device: str | None
    ) -> tuple[np.ndarray, dict[str, float]]:
        """[groups, samples, rewards], with NaN for None; and the figures that the rewards logged.

        Without a `device`, reward models are not loaded, and give NaN.
        """
        self._logged.clear()
        state = SimpleNamespace(global_step=max(0, step - 1), max_steps=steps)
        columns = []
        for name, function in zip(self.names, self._functions, strict=True):
            if isinstance(function, RewardModel):
                answers = _conversations(groups)
                columns.append(function(answers, device) if device else [math.nan] * len(answers))
                continue
            call = partial(self._call, function, state)
            try:
                columns.append(call(groups))
            except _Fault as fault:
                where = _locate(fault, call, groups)
                raise BadReward(
                    f"grpo.rewards: {name} {fault.cause} on {where}. {fault.fix}"
                ) from None
        values = np.array(columns, np.float64).T.reshape(len(groups), -1, len(self.names))
        return values, {name: float(np.mean(own)) for name, own in self._logged.items()}

    def _call(self, function: Callable[..., Any], state: Any, groups: list[Group]) -> list[float]:
        arguments: dict[str, Any] = self._arguments(groups) | {
            "trainer_state": state,
            "log_metric": lambda name, value: self._logged[name].append(float(value)),
            "log_extra": lambda column, values: None,
        }
        seconds = seconds_of(self._settings.timeout)
        try:
            result = deadline.call_within(
                seconds, partial(function, **_accepted(function, arguments))
            )
        except deadline.Overdue:
            cause = f"gave no result within {self._settings.timeout}"
            raise _Fault(cause, "Correct it, or raise grpo.timeout") from None
        except (Exception, SystemExit) as error:
            raise _Fault(f"failed ({code.describe_error(error)})") from None
        return _checked(result, len(arguments["completions"]))

    def _arguments(self, groups: list[Group]) -> dict[str, Any]:
        """A list for each, with an entry for each answer. They are copies, which it may change."""
        answers = [(group, text) for group in groups for text in group.texts]
        arguments = {
            name: [group.columns.get(name) for group, _ in answers] for name in self._columns
        }
        arguments["prompts"] = [group.prompt for group, _ in answers]
        arguments["completions"] = [
            text if isinstance(group.prompt, str) else [{"role": "assistant", "content": text}]
            for group, text in answers
        ]
        arguments["completion_ids"] = [ids for group in groups for ids in group.token_ids]
        return copy.deepcopy(arguments)


def _accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _checked(result: Any, count: int) -> list[float]:
    try:
        values = [None if value is None else float(value) for value in result]
    except (TypeError, ValueError):
        raise _Fault(f"returned {quoted(result)}", "Return a number for each completion") from None
    if len(values) != count:
        cause = f"returned {plural(len(values), 'reward')} for {plural(count, 'completion')}"
        raise _Fault(cause, "Return one for each")
    for answer, value in enumerate(values):
        if value is not None and not math.isfinite(value):
            raise _Fault(f"returned {value}", "Return None where it doesn't apply", answer)
    return [math.nan if value is None else value for value in values]


def _locate(fault: _Fault, call: Callable[[list[Group]], Any], groups: list[Group]) -> str:
    """A reward is called for many rows at once, so it is tried again on each alone."""
    if fault.answer is not None:
        return groups[fault.answer // len(groups[0].texts)].where
    if len(groups) == 1:
        return groups[0].where
    for group in groups:
        try:
            call([group])
        except _Fault:
            return group.where
    return f"{plural(len(groups), 'row')} together, the first of them {groups[0].where}"


def _conversations(groups: list[Group]) -> list[Conversation]:
    return [
        replace(
            group.conversation,
            messages=[*group.conversation.messages, {"role": "assistant", "content": text}],
        )
        for group in groups
        for text in group.texts
    ]
