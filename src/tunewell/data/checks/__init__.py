"""Checks on the data that end in a warning or a question for the user."""
