model: runs/shop
data:
  train: preferences.jsonl
  holdout: 0
lora: {}  # goes on training the same adapter
train: {epochs: 2, batch_size: 4, learning_rate: 1e-4}
