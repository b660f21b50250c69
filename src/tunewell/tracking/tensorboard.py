"""TensorBoard's event files, in the run's folder."""

import time

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from tunewell.tracking.base import Line, Tracker, numbers


class TensorBoard(Tracker):
    """Writes a run's metrics as event files, in `tensorboard/` within its folder."""

    def open(self, step: int) -> None:
        self._writer = EventFileWriter(str(self.folder.path / "tensorboard"))
        # Readers drop what an earlier attempt wrote from this step on.
        start = SessionLog(status=SessionLog.START)
        self._writer.add_event(Event(wall_time=time.time(), step=step + 1, session_log=start))

    def log(self, lines: list[Line]) -> None:
        for line in lines:
            values = [
                Summary.Value(tag=key, simple_value=value) for key, value in numbers(line).items()
            ]
            summary = Summary(value=values)
            self._writer.add_event(Event(wall_time=time.time(), step=line["step"], summary=summary))
        self._writer.flush()

    def finish(self, run_state: str) -> None:
        self._writer.close()
