"""Merges an adapter into its base model and verifies the result, as a run of its own."""
