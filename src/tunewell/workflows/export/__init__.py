"""Implements `export`: converts a model to ONNX or GGUF, and checks it against the original."""
