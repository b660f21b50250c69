output: ..
model: ../base
data:
  train:
    path: ../train.jsonl
  holdout: 6
train:
  batch_size: 4
  steps: 8
  learning_rate: 0.01
eval:
  every: 4
  metric: loss
save:
  keep: 1
compute:
  device: cpu
  precision: fp32
