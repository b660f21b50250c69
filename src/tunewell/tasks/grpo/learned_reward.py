"""Uses a trained reward model as one of GRPO's rewards."""

import numpy as np
import torch

from tunewell.data.chat.conversations import Conversation
from tunewell.data.examples import Example
from tunewell.data.steps import micro_batches
from tunewell.errors import Refused
from tunewell.hardware.cpu.matmul import Backends
from tunewell.job.schema import Job
from tunewell.models.batch import Batch
from tunewell.models.loading import model_loading
from tunewell.models.loading.source import ModelSource, locate
from tunewell.models.network import Network
from tunewell.models.spec import ModelSpec
from tunewell.tasks import building
from tunewell.tasks.preference.reward import Reward

TOKENS_AT_ONCE = 2048
ROLES = {"messages": ["messages"]}


def locate_reward_model(name: str) -> ModelSource:
    """Find the files of a reward that is neither a function nor built in."""
    try:
        return locate(name)
    except Refused as refusal:
        raise Refused(
            f"grpo.rewards: {str(refusal).removeprefix('model: ')} A function is named as "
            "FILE.py:NAME, and the built-in rewards are answer, regex, json and length."
        ) from None


class RewardModel:
    """A model that gives a conversation one score. Its weights are loaded at the first call."""

    def __init__(self, name: str, trust_remote_code: bool) -> None:
        source = locate_reward_model(name)
        try:
            self._spec = ModelSpec(source, None, trust_remote_code)
        except Refused as refusal:
            raise Refused(f"grpo.rewards: {str(refusal).removeprefix('model: ')}") from None
        if not self._spec.head.gives_one_score(self._spec.config):
            raise Refused(
                f"grpo.rewards: {name} doesn't give one score. Name a run of the task reward."
            )
        job = Job.model_validate({"model": name, "task": "reward", "data": {"train": "unused"}})
        building.configure(Reward, job, self._spec, [ROLES])
        self._task = Reward(self._spec, job, ROLES)
        self._network: Network | None = None

    def _load(self, device: str) -> Network:
        has_bf16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        is_bf16 = has_bf16 and self._spec.config.dtype == torch.bfloat16
        model = model_loading.for_inference(
            self._spec, torch.bfloat16 if is_bf16 else torch.float32
        )
        return Network(model, self._spec, Backends()).to(device).eval()

    @torch.no_grad()
    def __call__(self, conversations: list[Conversation], device: str) -> list[float]:
        """Return the model's score for each conversation."""
        self._network = self._network or self._load(device)
        examples = []
        for conversation in conversations:
            encoding, _ = self._task.encode_conversation(conversation)
            fields = {name: np.array(values) for name, values in encoding.fields.items()}
            examples.append(Example(0, np.array(encoding.tokens), fields))
        scores = np.zeros(len(examples))
        lengths = np.array(list(map(len, examples)))
        for positions in micro_batches(lengths, TOKENS_AT_ONCE, padded=True):
            batch = Batch([examples[position] for position in positions], device)
            scores[positions] = self._network(Network.class_logits, batch)[:, 0].cpu().numpy()
        return list(scores.tolist())
