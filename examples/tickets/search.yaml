model: sentence-transformers/all-MiniLM-L6-v2
data:
  train: train.csv
  holdout: 20
train: {epochs: 5}
sweep:
  trials: 3
  space:
    train.learning_rate: {log: [5e-5, 5e-4]}
