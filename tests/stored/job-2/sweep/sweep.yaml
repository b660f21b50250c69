model: base
output: .
data: {train: train.jsonl, holdout: 6}
train: {steps: 8, batch_size: 4}
eval: {every: 4, metric: loss}
save: {keep: 1}
compute: {device: cpu, precision: fp32}
sweep:
  trials: 2
  space:
    train.learning_rate: [0.01, 0.02]
