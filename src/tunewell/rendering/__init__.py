"""Turns texts and conversations into tokens, and generated tokens back into responses."""
