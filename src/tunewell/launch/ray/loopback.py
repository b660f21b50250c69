"""`ray start`, kept to loopback: python -m tunewell.launch.ray.loopback OPTIONS

Ray replaces 127.0.0.1 with the machine's outer address, unless told that no cluster is wanted.
Its processes are told so by their environment. Only the command itself must allow a second node.
"""

import os
import sys

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

from ray._private import ray_constants, services
from ray.scripts import scripts

ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda *_: "127.0.0.1"
scripts.cli(["start", "--block", "--node-ip-address=127.0.0.1", *sys.argv[1:]])
