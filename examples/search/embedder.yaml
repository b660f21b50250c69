model: sentence-transformers/all-MiniLM-L6-v2
data:
  train: train.csv
  eval: test.csv
train: {epochs: 8}
