"""On a Ray cluster's node: python -m tunewell.workflows.merge RUN [key=value ...]"""

import sys
from pathlib import Path

from tunewell import console
from tunewell.errors import Failed, Interrupted, Refused
from tunewell.launch.agent import end_with_parent
from tunewell.runs.folder import RunFolder

end_with_parent()
from tunewell.workflows.merge import attempt  # noqa: E402

folder = RunFolder(Path(sys.argv[1]))
try:
    with console.relayed(None), console.transcribed() as transcript:
        attempt.resume(folder, sys.argv[2:], transcript)
except Refused as refusal:
    with folder.owned():
        folder.set_status(state="failed", reason=str(refusal))
    sys.exit(2)
except (Failed, Interrupted):
    sys.exit(1)
