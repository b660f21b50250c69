"""A request's model, tokenizer and task, ready to run."""

from typing import Any

import torch

from tunewell.data.examples import Example
from tunewell.engines.native import Native
from tunewell.hardware.choices import Choices, choose
from tunewell.inference.request import Request
from tunewell.models import loading
from tunewell.models.assembly import assemble
from tunewell.models.blueprint import Blueprint
from tunewell.prepare.examples import task_for
from tunewell.tasks.protocol import Task


class Loaded:
    def __init__(self, request: Request, *, answered: bool) -> None:
        self.job = job = request.job
        self.blueprint = Blueprint(request.model, job.task, job.trust_remote_code)
        self.roles = request.roles(self.blueprint.task, answered=answered)
        self.task: Task = task_for(self.blueprint, job.data, self.roles)
        self.choices: Choices = choose(job.compute, self.blueprint.size, 0, False)
        config = self.blueprint.config
        self.labels: list[str] = []
        if self.blueprint.task == "classify":
            self.labels = [str(config.id2label[index]) for index in range(config.num_labels)]

    def engine(self, sample: list[Example]) -> Native:
        def load(dtype: torch.dtype) -> Any:
            return loading.for_inference(self.blueprint, dtype)

        network, choices = assemble(
            self.blueprint, load, self.choices, self.task.loss, sample, training=False
        )
        return Native(network, choices, self.job.train)
