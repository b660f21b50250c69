"""What the user sees on standard error: remarks, warnings and progress. A run's log gets a copy."""

from tunewell.console.formatting import clock, format_metrics, printable, shell_word, short_path
from tunewell.console.messages import Transcript, log, muted, relayed, say, transcribed, warn
from tunewell.console.progress import Bar
from tunewell.console.replay import Replay

__all__ = [
    "Bar",
    "Replay",
    "Transcript",
    "clock",
    "format_metrics",
    "log",
    "muted",
    "printable",
    "relayed",
    "say",
    "shell_word",
    "short_path",
    "transcribed",
    "warn",
]
