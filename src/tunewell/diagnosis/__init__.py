"""`doctor`: checks this machine, or names the root cause in any tool's log."""
