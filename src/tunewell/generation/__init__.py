"""Text generation, for evaluation, GRPO, `predict`, `chat` and `serve`."""
