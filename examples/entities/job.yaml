model: sentence-transformers/all-MiniLM-L6-v2
data:
  train: orders.jsonl
  holdout: 30
train: {epochs: 8}
