"""Text generation, for evaluation, rollouts, `predict`, `chat` and `serve`."""
