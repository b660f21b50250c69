"""What the user's machine tells a run's driver. It travels as JSON, under these fields' names."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from tunewell.launch.ray.shapes import NodeShape

PROTOCOL = 1  # of the order, and of the events in `mirror`


@dataclass
class Order:
    """What a Ray job's driver needs to start a run: its folder, settings and environment.

    It holds credentials, so it passes through the head node's memory and is never stored.
    """

    protocol: int
    folder: str  # the run's path on the cluster
    created: float | None  # from the run's status, which tells it from another of that name
    overrides: list[str]
    ray: dict[str, Any]  # the job's section
    compute: dict[str, Any]  # the job's section
    promised: list[NodeShape]  # all the nodes that the cluster may come to have
    one_machine: bool  # whether all nodes are processes on one machine
    env: dict[str, str]
    parcels: int = 0  # how many pieces of the zipped run folder have been uploaded

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "Order":
        order = cls(**{name: content[name] for name in cls.__dataclass_fields__})
        order.promised = [NodeShape(*shape) for shape in order.promised]
        return order


def package_name(submission: str, number: int) -> str:
    """Return the name of one of a Ray job's uploads, which Ray requires to end in `.zip`.

    Number 0 is the `Order`, and the pieces of the zipped run folder count from 1.
    """
    return f"{submission}-{number}.zip"
