model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: conversations.jsonl
  holdout: 0
lora: {rank: 8}
train: {epochs: 6, batch_size: 4, learning_rate: 2e-3}
