"""What each command does, from checking its arguments to its result or run folder."""
