"""An engine runs passes and updates on a network, on one worker of a team. It knows no tasks."""

import importlib

from tunewell.engines.base import Engine
from tunewell.engines.team import Team
from tunewell.hardware.choices import Choices
from tunewell.job.schema import Job
from tunewell.models.network import Network

ENGINES = {"native": "Native", "fsdp2": "Fsdp2", "deepspeed": "DeepSpeed"}


def start(network: Network, choices: Choices, job: Job, team: Team) -> Engine:
    module = importlib.import_module(f"tunewell.engines.{choices.engine}")
    engine: Engine = getattr(module, ENGINES[choices.engine])(network, choices, job, team)
    return engine
