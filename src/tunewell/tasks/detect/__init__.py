"""Guesses a file's task and the roles of its columns, without importing torch."""
