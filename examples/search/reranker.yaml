model: cross-encoder/ms-marco-MiniLM-L6-v2
task: classify
data:
  train: train.csv
  eval: test.csv
  mine_negatives: 3
