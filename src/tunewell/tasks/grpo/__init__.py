"""Reinforcement learning by GRPO: the task, its rollouts and its rewards."""
