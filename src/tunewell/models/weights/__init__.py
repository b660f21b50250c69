"""Weights in files: read lazily, merged, and written in shards or pieces."""
