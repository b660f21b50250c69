"""Loads the simulated device as Python starts, except in launchers, which compute nothing."""

import sys

if not {"tunewell.launch.agent", "torch.distributed.run"} & set(sys.orig_argv):
    from simcuda import startup

    startup.load()
