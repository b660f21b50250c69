model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sums.jsonl
  holdout: 10
lora: {rank: 8}
grpo:
  rewards: [rewards.py:right, rewards.py:short]
  weights: [1, 0.5]
  max_new_tokens: 16
train: {steps: 30, learning_rate: 5e-4}
