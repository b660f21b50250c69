"""Calls a job's rewards on completions, and names the function and the row if one fails."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tunewell.data.chat.conversations import Conversation
from tunewell.errors import BadReward, Refused, plural
from tunewell.job import code
from tunewell.job.schema import Job
from tunewell.job.values import BUILT_IN_REWARD, seconds_of
from tunewell.tasks.grpo import built_in_rewards, reward_call, timeout, true_answers
from tunewell.tasks.grpo.learned_reward import RewardModel
from tunewell.tasks.grpo.reward_call import Fault, Outcome
from tunewell.tasks.grpo.reward_process import ProcessDied, RewardProcess
from tunewell.tasks.grpo.rollouts import Group

# A caller calls one reward with TRL's arguments and the trainer's state, in whichever process.
Caller = Callable[[dict[str, Any], dict[str, int]], Outcome]


def names_of(rewards: list[str]) -> list[str]:
    """Return the name under which each reward is logged. A repeated name gets a number."""
    names: list[str] = []
    for reward in rewards:
        built_in = BUILT_IN_REWARD.fullmatch(reward)
        name = built_in[1] if built_in else Path(code.name_of(reward)).name
        names.append(f"{name}_{len(names) + 1}" if name in names else name)
    return names


class Scorer:
    """Holds a job's rewards.

    Those from files run in a process of their own, which can be killed whatever they do. A
    function stays in this process if it shares state with it: one that was given from Python, or
    whose file also holds the job's task, metric or a callback.
    """

    def __init__(self, job: Job, columns: list[str], earlier: "Scorer | None" = None) -> None:
        """Load the job's rewards, which executes the user's files.

        `columns` are those that any row has beside its prompt. An `earlier` scorer, made for other
        rows, shares its reward models and its process with this one.
        """
        assert job.grpo is not None
        self._settings = job.grpo
        self._columns = columns
        self.names = names_of(job.grpo.rewards)
        self._models: dict[str, RewardModel] = earlier._models if earlier else {}
        self._isolated = _isolated_rewards(job)
        self._process: RewardProcess = (
            earlier._process if earlier else RewardProcess(partial(_load_files, self._isolated))
        )
        self._callers = [self._build(reward, job) for reward in job.grpo.rewards]
        self._logged: dict[str, list[float]] = defaultdict(list)

    def _build(self, reward: str, job: Job) -> Caller | RewardModel:
        """Load one entry of `grpo.rewards`: a built-in reward, a function or a reward model."""
        built_in = BUILT_IN_REWARD.fullmatch(reward)
        if built_in:
            name, argument = built_in.groups()
            function = built_in_rewards.build(
                name, argument, self._columns, self._settings.max_new_tokens
            )
            return partial(reward_call.call, function)
        if reward in self._isolated:
            self._process.start()
            return partial(self._process.call, reward_call.call_from_file, reward)
        if code.is_reference(reward):
            return partial(_call_here, code.load(reward, "grpo.rewards"))
        if reward not in self._models:
            self._models[reward] = RewardModel(reward, job.trust_remote_code)
        return self._models[reward]

    def answer_columns(self) -> list[str]:
        """Return the columns from which the built-in `answer` rewards read true answers."""
        built_in = filter(None, map(BUILT_IN_REWARD.fullmatch, self._settings.rewards))
        named = [match[2] for match in built_in if match[1] == "answer"]
        return [true_answers.choose_column(name, self._columns) for name in named]

    def score(
        self, groups: list[Group], step: int, steps: int, device: str | None
    ) -> tuple[np.ndarray, dict[str, float]]:
        """Call every reward on every completion. Return the values, and the metrics they logged.

        The values are [groups, samples, rewards], with NaN for None. Without a `device`, reward
        models are not loaded, and give NaN.
        """
        self._logged.clear()
        state = {"global_step": max(0, step - 1), "max_steps": steps}
        columns = []
        for reward, name, caller in zip(
            self._settings.rewards, self.names, self._callers, strict=True
        ):
            if isinstance(caller, RewardModel):
                answers = _conversations(groups)
                columns.append(caller(answers, device) if device else [math.nan] * len(answers))
                continue
            call = partial(self._call, reward, caller, state)
            try:
                columns.append(call(groups))
            except Fault as fault:
                where = _locate(fault, call, groups)
                raise BadReward(
                    f"grpo.rewards: {name} {fault.cause} on {where}. {fault.fix}"
                ) from None
        values = np.array(columns, np.float64).T.reshape(len(groups), -1, len(self.names))
        return values, {name: float(np.mean(own)) for name, own in self._logged.items()}

    def _call(
        self, reward: str, caller: Caller, state: dict[str, int], groups: list[Group]
    ) -> list[float]:
        """Return one reward's value for each completion, or raise `Fault`."""
        arguments = self._arguments(groups, with_reasoning=not _reads_only_the_answer(reward))
        try:
            with timeout.within(seconds_of(self._settings.timeout)):
                outcome = caller(arguments, state)
        except timeout.Overdue:
            cause = f"gave no result within {self._settings.timeout}"
            raise Fault(cause, "Correct it, or raise grpo.timeout") from None
        except ProcessDied as death:
            raise Fault(str(death)) from None
        if "fault" in outcome:
            raise Fault(*outcome["fault"])
        for name, value in outcome["logged"]:
            self._logged[name].append(value)
        return outcome["rewards"]

    def _arguments(self, groups: list[Group], *, with_reasoning: bool) -> dict[str, Any]:
        """Build TRL's arguments to a reward, each with an entry for each completion.

        They are a copy, since a reward may change them.
        """
        answers = [
            (group, text)
            for group in groups
            for text in (group.texts if with_reasoning else group.answers)
        ]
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


def _reads_only_the_answer(reward: str) -> bool:
    """Return whether a reward gets completions without their reasoning."""
    built_in = BUILT_IN_REWARD.fullmatch(reward)
    return built_in is not None and built_in[1] in built_in_rewards.OF_THE_ANSWER


def _isolated_rewards(job: Job) -> list[str]:
    """Return the rewards in files that this process has no other reason to execute."""
    files = [
        (key, reference, reference.rpartition(":")[0])
        for key, reference in code.references_in(job)
        if code.names_file(reference)
    ]
    executed_here = {file for key, _, file in files if key != "grpo.rewards"}
    return [reference for _, reference, file in files if file not in executed_here]


def _load_files(rewards: list[str], process: RewardProcess) -> None:
    """Execute the rewards' files in the reward process, and refuse one that fails."""
    for reward in rewards:
        try:
            refusal = process.call(reward_call.load_from_file, reward)
        except ProcessDied as death:
            refusal = f"grpo.rewards: executing the file of {reward} {death}. Correct the file."
        if refusal:
            raise Refused(refusal)


def _call_here(
    function: Callable[..., Any], arguments: dict[str, Any], state: dict[str, int]
) -> Outcome:
    """Call a reward in this process, where a signal interrupts it at the deadline."""
    outcome: Outcome = timeout.interruptible(partial(reward_call.call, function, arguments, state))
    return outcome


def _locate(fault: Fault, call: Callable[[list[Group]], Any], groups: list[Group]) -> str:
    """Return the place of the row on which a reward has failed, for the error message.

    A reward is called for many rows at once, so this may call it again on each row alone.
    """
    if fault.answer is not None:
        return groups[fault.answer // len(groups[0].texts)].where
    if len(groups) == 1:
        return groups[0].where
    for group in groups:
        try:
            call([group])
        except Fault:
            return group.where
    return f"{plural(len(groups), 'row')} together, the first of them {groups[0].where}"


def _conversations(groups: list[Group]) -> list[Conversation]:
    """Return each completion as the last turn of its prompt's conversation, for a reward model."""
    return [
        replace(
            group.conversation,
            messages=[*group.conversation.messages, {"role": "assistant", "content": text}],
        )
        for group in groups
        for text in group.texts
    ]
