"""GRPO: the model completes each prompt several times, and learns from the better completions."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tunewell.console import say, warn
from tunewell.data.chat.conversations import conversation_of
from tunewell.data.checks import survey
from tunewell.data.columns import Roles, Shape
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, Encoding, parse_rows, text_hash
from tunewell.data.examples import Example, Examples
from tunewell.data.order import permutation, seed_of
from tunewell.data.rows import Chunk, TooLong, folded, joined
from tunewell.errors import BadReward, Refused, StepAbandoned, plural
from tunewell.generation.generator import Completion, Prompt, Sampling
from tunewell.job.defaults import by_rows
from tunewell.job.schema import Job
from tunewell.job.unused_keys import useless
from tunewell.metrics.evaluation import Evaluation
from tunewell.metrics.row_scores import RowScores
from tunewell.models.heads import LANGUAGE_MODEL
from tunewell.rendering.configuration import choose_template
from tunewell.rendering.renderer import ChatRenderer
from tunewell.tasks.base import NO_DATA, REWARD, Step, Task, TaskData, require_no_dropout
from tunewell.tasks.detect.grpo import GrpoDetector
from tunewell.tasks.grpo import true_answers
from tunewell.tasks.grpo.rollouts import Group, Rollout
from tunewell.tasks.running import Runner

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.network import Network
    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.base import Loss
    from tunewell.tasks.grpo.rewards import Scorer
    from tunewell.tasks.running import PredictBatches

FLAT_STEPS = 5  # After this many steps in a row with equal rewards in every group, a run warns.
SHOWN = 20  # The report shows the first completion of this many prompts.
COMPLETIONS_AT_ONCE = 32  # An evaluation samples this many at a time, unless a step has more.
NOTHING_TO_LEARN = (
    "Nothing can be learned: every group's rewards are equal{when}. Unless every answer is right "
    "already, make the reward finer, or raise grpo.samples, grpo.temperature or "
    "grpo.max_new_tokens."
)
NEVER_APPLIED = (
    "The reward {name} never applied: it returned None for every answer{when}. Check the "
    "function, and that the columns that it reads are filled in."
)
NO_SCORE = "{metric} is shown as 0 but has no value, since every answer got None."


class Grpo(Task):
    """Group relative policy optimization, with one update for each batch of rollouts.

    In the cache, an example is a prompt, and its reference holds the row's cells for the rewards.
    In a step, an example is a prompt with one sampled completion, and its label is the advantage.
    """

    head = LANGUAGE_MODEL
    shapes = (
        Shape(("prompt",), optional=("context", "system", "history", "tools")),
        Shape(("messages",), optional=("system", "tools")),
    )
    detector = GrpoDetector()
    keys = ("grpo", "data.prompt_prefix", "eval.samples")
    learning_rate_divisor = 2
    uses_dropout = False
    has_predictions = False
    plots_untuned_model = True
    loss_shows_progress = False
    reads_every_column = True

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles, data: TaskData = NO_DATA) -> None:
        super().__init__(spec, job, roles, data)
        assert job.grpo is not None
        self._settings = job.grpo
        self._scorers: dict[object, Scorer] = {}  # by the cache whose columns they are given
        self._checked: set[object] = set()  # the caches whose true answers have been checked
        self._flat_steps = 0
        self._unapplied_steps: dict[str, int] = {}  # in a row, for each reward
        if data.train is not None:
            # A reward that can't be loaded is refused before the model is, also on resuming.
            self._scorer(data.train)

    @cached_property
    def renderer(self) -> ChatRenderer:
        return ChatRenderer(self.spec, self.job)

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        if job.grpo is None:
            raise Refused(
                "grpo.rewards is missing. Add it, as in 'grpo.rewards=[answer, rewards.py:polite]'."
            )
        weights = job.grpo.weights
        count = len(job.grpo.rewards)
        if weights and len(weights) != count:
            sizes = f"{plural(len(weights), 'weight')} for {plural(count, 'reward')}"
            raise Refused(f"grpo.weights has {sizes}. Give one for each.")
        if not spec.is_decoder:
            raise Refused(
                f"model: grpo needs a decoder, and {spec.source.name} is not one. Choose one."
            )
        if job.data.loss_on != "response":
            raise useless("data.loss_on", "grpo learns from the answers that it samples")
        require_no_dropout(job, spec, "which would make it differ from the model that sampled")
        choose_template(job, spec, roles)

    def default_epochs(self, rows: int) -> int:
        return by_rows(rows, {500: 3}, 1)

    def default_batch_size(self, rows: int) -> int:
        return by_rows(rows, {500: 2, 5000: 4}, 8)

    def trained_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """Return the lengths of a step's examples if every completion reached its limit."""
        return np.repeat(lengths - 1 + self._settings.max_new_tokens, self._settings.samples)

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        """Tokenize each row's prompt, and store all of its cells for the rewards."""
        prompts, faults = parse_rows(chunk, self.roles, self._encode_prompt)
        own = {folded(name) for name in self.roles.get("prompt") or self.roles["messages"]}
        others = {chunk.spellings.get(n, n): chunk.cells(n) for n in chunk.columns if n not in own}
        cells = chunk.rows(self.roles)
        rows = []
        for position, ids in prompts.items():
            # The prompt gets an empty completion, so that the self-check has a loss.
            tokens = [*ids, self.renderer.stop_ids[0]]
            encoding = Encoding(tokens, {"loss_mask": np.arange(len(tokens)) > 0})
            row = EncodedRow(position, [encoding], text_hash(repr(ids)))
            extras = {name: column[position] for name, column in others.items()}
            row.reference = json.dumps([cells[position], extras], default=str)
            rows.append(row)
        return EncodedChunk.of(rows, faults, self.field_types)

    def _encode_prompt(self, cells: Cells) -> list[int]:
        ids = self.renderer.prompt_ids(cells)
        if len(ids) >= self.max_length:
            raise TooLong(f"the prompt alone fills data.max_length ({self.max_length:,} tokens)")
        return ids

    def check_data(self, train: Examples) -> None:
        super().check_data(train)
        self._check_true_answers(train, may_refuse=True)

    def _check_true_answers(self, examples: Examples, *, may_refuse: bool) -> None:
        """Check the true answers that the built-in reward `answer` reads, once for each cache.

        This covers all rows of a split's files, including those that are held out.
        """
        cache = examples.cache
        if cache in self._checked:
            return
        self._checked.add(cache)

        def cells(column: str) -> Iterator[tuple[str, Any]]:
            for row in range(len(cache)):
                _, extras = json.loads(cache.values("references", row).tobytes())
                yield survey.where(cache.place(row)), extras.get(column)

        refuse = may_refuse and self.job.data.on_bad_row != "skip"
        for column in self._scorer(examples).answer_columns():
            true_answers.check(column, cells(column), refuse=refuse)

    def _scorer(self, examples: Examples) -> Scorer:
        """Return the scorer that passes the columns of these examples' files to the rewards."""
        from tunewell.tasks.grpo.rewards import Scorer

        cache = examples.cache
        if cache not in self._scorers:
            names: dict[str, str] = {}
            for recipe in cache.recipes:
                own = map(folded, recipe.roles.get("prompt") or recipe.roles["messages"])
                spellings = recipe.rows.column_names(recipe.columns)
                names |= {key: spellings[key] for key in sorted(spellings.keys() - set(own))}
            earlier = next(iter(self._scorers.values()), None)
            self._scorers[cache] = Scorer(self.job, list(names.values()), earlier)
        return self._scorers[cache]

    def _group(self, examples: Examples, example: Example) -> Group:
        """Build a prompt's group from its stored cells. The group has no completions yet."""
        cells, extras = json.loads(examples.cache.values("references", example.id).tobytes())
        conversation = conversation_of(cells, answered=False)
        is_text = "prompt" in cells and not isinstance(cells["prompt"][0], list)
        prompt = joined(cells["prompt"], "prompt") if is_text else conversation.messages
        return Group(survey.where(examples.cache.place(example.id)), prompt, conversation, extras)

    def try_rewards(self) -> None:
        """Call the rewards on a made-up completion and print the results, for `plan`."""
        train = self.data.train
        assert train is not None
        group = self._group(train, train.take([0])[0])
        text = "The answer is 42."
        group.texts = group.answers = [text] * self._settings.samples
        group.token_ids = [self.tokenizer.encode(text, add_special_tokens=False)] * len(group.texts)
        scorer = self._scorer(train)
        try:
            values, _ = scorer.score([group], 0, 0, device=None)
        except BadReward as fault:
            raise Refused(f"{fault}.") from None
        pairs = zip(scorer.names, values[0, 0], strict=True)
        shown = ", ".join(f"{name} {'none' if np.isnan(v) else f'{v:g}'}" for name, v in pairs)
        say(f"For the made-up answer {text!r}, the rewards give: {shown}.")

    def _sample(
        self, runner: Runner, prompts: list[Example], keys: list[str], max_groups: int
    ) -> list[list[Completion]]:
        """Sample a group of completions for each prompt, from the model as it is now.

        A completion's seed comes from its prompt's key and its own number within the group.
        """
        from tunewell.generation.distributed import DistributedGenerator

        settings = self._settings
        requests = []
        for prompt, key in zip(prompts, keys, strict=True):
            ids = _prompt_of(prompt).tolist()
            for number in range(settings.samples):
                sampling = Sampling(settings.temperature, seed_of("sample", key, number))
                requests.append(
                    Prompt(ids, settings.max_new_tokens, self.renderer.stop_ids, sampling)
                )
        generator = DistributedGenerator(runner, self.spec, settings.samples, max_groups)
        completions = list(generator.generate(requests))
        starts = range(0, len(completions), settings.samples)
        return [completions[start : start + settings.samples] for start in starts]

    def _roll_out(
        self, runner: Runner, split: Examples, prompts: list[Example], keys: list[str], step: int
    ) -> Rollout:
        """Sample a group of completions for each prompt, and score them with the rewards."""
        # A run that is under way or resumed is not stopped over its true answers.
        self._check_true_answers(split, may_refuse=self.data.train is None)
        samples = self._settings.samples
        at_once = len(prompts)
        if step == 0:  # An evaluation may have many more prompts than a step.
            at_once = self.job.train.batch_size or 1
        max_groups = max(at_once, COMPLETIONS_AT_ONCE // samples)
        completions = self._sample(runner, prompts, keys, max_groups)
        groups = [self._group(split, prompt) for prompt in prompts]
        for group, own in zip(groups, completions, strict=True):
            group.token_ids = [completion.tokens_with_stop for completion in own]
            group.texts = self.tokenizer.batch_decode(group.token_ids, skip_special_tokens=True)
            group.answers = self._without_reasoning(group)

        scorer = self._scorer(split)
        logged: dict[str, float] = {}
        if runner.is_dry_run:
            by_reward = np.random.default_rng(0).random((len(groups), samples, len(scorer.names)))
        else:
            by_reward, logged = _score_on_main(runner, scorer, groups, step)
        rewards = np.nansum(by_reward * np.array(self._settings.weights or 1.0), -1)
        rewards[np.isnan(by_reward).all(-1)] = np.nan
        reasons = np.array([[each.finish_reason for each in own] for own in completions])
        is_cut_off = reasons == "length"
        return Rollout(groups, rewards, by_reward, scorer.names, is_cut_off, logged)

    def _without_reasoning(self, group: Group) -> list[str]:
        """Return the text of each of a group's completions, without its reasoning."""
        opens_reasoning = isinstance(group.prompt, str) and group.prompt.rstrip().endswith(
            "<think>"
        )
        answers = []
        for ids, text in zip(group.token_ids, group.texts, strict=True):
            read = self.renderer.parse_response(ids)
            if opens_reasoning and "</think>" not in self.tokenizer.decode(ids):
                answers.append("")
            elif "tool_calls" in read and "reasoning" not in read:  # a call may be plain JSON
                answers.append(text)
            else:
                answers.append(read["text"])
        return answers

    def prepare_step(self, runner: Runner, examples: list[Example], seed: int, step: int) -> Step:
        """Sample and score completions of a step's prompts, and make them the step's examples."""
        keys = [f"{seed} {step} {example.id}" for example in examples]
        assert self.data.train is not None
        rollout = self._roll_out(runner, self.data.train, examples, keys, step)
        advantages = rollout.advantages()
        sampled = [
            _after_prompt(prompt, ids, advantage)
            for prompt, group, own in zip(examples, rollout.groups, advantages, strict=True)
            for ids, advantage in zip(group.token_ids, own.tolist(), strict=True)
        ]
        metrics = rollout.logged | {name: each.score() for name, each in rollout.scores().items()}
        metrics |= {"examples": len(examples), "tokens": sum(map(len, sampled))}

        self._warn_about_idle_steps(rollout, min(FLAT_STEPS, runner.steps))
        if self._settings.kl:
            return Step(self._with_reference(runner, sampled), metrics)
        if getattr(self.spec.config.get_text_config(), "router_aux_loss_coef", 0):
            return Step(sampled, metrics)  # Every completion adds to the router's loss.
        return Step(_without_idle(sampled), metrics)

    def _warn_about_idle_steps(self, rollout: Rollout, patience: int) -> None:
        """Warn once a reward hasn't applied, or no rewards have differed, for `patience` steps."""
        when = f" in the last {plural(patience, 'step')}"
        self._unapplied_steps = {
            name: self._unapplied_steps.get(name, 0) + 1 for name in rollout.unapplied()
        }
        for name, steps in self._unapplied_steps.items():
            if steps == patience:
                warn(NEVER_APPLIED.format(name=name, when=when))
        if np.isnan(rollout.rewards).all():
            return
        self._flat_steps = 0 if rollout.advantages().any() else self._flat_steps + 1
        if self._flat_steps == patience > 0:
            warn(NOTHING_TO_LEARN.format(when=when))

    def _log_probs(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """Return the log-probabilities of `tokens` at the sampling temperature, as [tokens]."""
        import torch.nn.functional as F

        temperature = self._settings.temperature
        scaled = logits if temperature == 1 else logits / temperature
        return -F.cross_entropy(scaled, tokens, reduction="none")

    def _with_reference(self, runner: Runner, sampled: list[Example]) -> list[Example]:
        """Add the untuned model's log-probabilities to each example, as the field `reference`."""

        def log_probs(network: Network, batch: Batch) -> Tensor:
            """Return each token's log-probability, as [examples, longest, 1]."""
            tokens = batch.tokens[batch.supervised]
            own = network.token_scores(batch, lambda x, rows: self._log_probs(x, tokens[rows]))
            spread = own.new_zeros(len(batch.tokens)).index_copy(0, batch.supervised, own)
            return batch.padded(spread[:, None])

        return [
            replace(example, fields=example.fields | {"reference": row[: len(example), 0]})
            for example, row in zip(sampled, runner.untuned(log_probs, sampled), strict=True)
        ]

    def loss(self, network: Network, batch: Batch) -> Loss:
        """Return the policy-gradient loss with its KL penalty, summed over the completions' tokens.

        The current policy has sampled the completions, so all importance ratios are 1, and none
        needs clipping.
        """
        # These have an entry for each token of the completions.
        tokens = batch.tokens[batch.supervised]
        segments = batch.segment_ids[batch.supervised]
        advantages = batch.labels[segments]
        divergences = []

        def token_losses(logits: Tensor, rows: slice) -> Tensor:
            log_probs = self._log_probs(logits, tokens[rows])
            # Each ratio is 1, and carries the gradient of its log-probability.
            ratios = (log_probs - log_probs.detach()).exp()
            if not self._settings.kl:
                return -advantages[rows] * ratios
            gaps = batch.field("reference")[batch.supervised[rows]] - log_probs
            kl = gaps.expm1() - gaps  # Schulman's k3 estimator
            divergences.append(kl.detach().sum())
            return (self._settings.kl * kl - advantages[rows]) * ratios

        loss = network.token_scores(batch, token_losses, summed=True)
        sums = {"kl": sum(divergences[1:], divergences[0])} if divergences else {}
        router_losses = network.router_losses(batch)
        if router_losses is not None:
            sums["router_loss"] = router_losses[segments].sum()
            loss = loss + sums["router_loss"]
        return loss, sums

    @property
    def metrics(self) -> Mapping[str, bool]:
        from tunewell.tasks.grpo.rewards import names_of

        each = {f"{REWARD}/{name}": True for name in names_of(self._settings.rewards)}
        return {REWARD: True, **each, "loss": False}

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        """Sample and score completions as a step does, with seeds that depend on the prompt alone.

        The evaluation's loss is the negative reward.
        """
        positions = np.sort(permutation(len(examples), "samples")[: self.job.eval.samples])
        prompts = examples.take(positions)
        keys = [str(text_hash(prompt.tokens.data)) for prompt in prompts]
        rollout = self._roll_out(cast(Runner, predict_batches), examples, prompts, keys, 0)
        scores = rollout.scores(positions, required=(REWARD, self.job.eval.metric))
        rewards = scores[REWARD].columns
        scores["loss"] = RowScores.of("mean", positions, **rewards | {"values": -rewards["values"]})
        shown = [
            {
                "prompt": self.input_text(examples, position),
                "text": group.texts[0],
                REWARD: None if np.isnan(own[0]) else float(own[0]),
                "where": group.where,
            }
            for position, group, own in zip(
                positions[:SHOWN], rollout.groups, rollout.rewards, strict=False
            )
        ]
        evaluation = Evaluation.of(scores, samples=shown)
        evaluation.totals["samples"] = len(positions)
        unapplied = rollout.unapplied()
        evaluation.findings = [
            NEVER_APPLIED.format(name=name, when=" in the evaluation") for name in unapplied
        ]
        for metric, each in scores.items():
            if metric != "loss" and not each.columns["weights"].any():
                warn(NO_SCORE.format(metric=f"eval/{metric}"))
        if np.unique(rollout.rewards).size == 1 and not np.isnan(rollout.rewards).all():
            evaluation.findings.append(NOTHING_TO_LEARN.format(when=""))
        return evaluation

    def input_text(self, examples: Examples, position: int) -> str:
        prompt = self._group(examples, examples.take([position])[0]).prompt
        return str(prompt if isinstance(prompt, str) else prompt[-1]["content"])

    def describe(self, example: Example) -> dict[str, Any]:
        text = self._decode(_prompt_of(example))
        answers = f"{self._settings.samples} sampled answers"
        return {"text": text, "supervised": answers, "pieces": [(text, False), (answers, True)]}


def _score_on_main(
    runner: Runner, scorer: Scorer, groups: list[Group], step: int
) -> tuple[np.ndarray, dict[str, float]]:
    """Call the rewards on the main worker. If it abandons the step, so does every worker."""

    def score() -> tuple[np.ndarray, dict[str, float]] | None:
        try:
            return scorer.score(groups, step, runner.steps, runner.device)
        except StepAbandoned:
            return None

    result: tuple[np.ndarray, dict[str, float]] | None = runner.from_main(score)
    if result is None:
        raise StepAbandoned
    return result


def _prompt_of(cached: Example) -> np.ndarray:
    """Return a cached example's prompt, without the stop token that `encode_chunk` has added."""
    return cached.tokens[:-1]


def _after_prompt(prompt: Example, completion: list[int], advantage: float) -> Example:
    """Build the training example of one completion, whose tokens alone carry a loss."""
    tokens = np.concatenate([_prompt_of(prompt), np.array(completion, np.int32)])
    loss_mask = np.arange(len(tokens)) >= len(tokens) - len(completion)
    return Example(prompt.id, tokens, {"loss_mask": loss_mask}, advantage, len(completion))


def _without_idle(sampled: list[Example]) -> list[Example]:
    """Drop the completions whose advantage is 0, since they have no gradient.

    Their tokens still count in the step's denominator, so the first example takes them over.
    """
    first, *others = [example for example in sampled if example.label] or sampled[:1]
    uncounted = sum(e.num_targets for e in sampled) - sum(e.num_targets for e in others)
    return [replace(first, num_targets=uncounted), *others]
