"""On a Ray cluster's node: python -m tunewell.merger RUN [key=value ...]"""

import sys
from pathlib import Path

from tunewell import progress
from tunewell.errors import Failed, Interrupted, Refused
from tunewell.launch.agent import end_with_parent
from tunewell.runs.folder import RunFolder

end_with_parent()
from tunewell.merger import wiring  # noqa: E402

folder = RunFolder(Path(sys.argv[1]))
try:
    with progress.relayed(None), progress.transcribed() as transcript:
        wiring.resume(folder, sys.argv[2:], transcript)
except Refused as refusal:
    with folder.owned():
        folder.set_status(state="failed", reason=str(refusal))
    sys.exit(2)
except (Failed, Interrupted):
    sys.exit(1)
