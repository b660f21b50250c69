"""Normalises every chat format to OpenAI's list of messages."""
