"""The job file: its schema, its YAML, its overrides and its defaults. Imports nothing heavy."""
