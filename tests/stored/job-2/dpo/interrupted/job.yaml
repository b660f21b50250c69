version: 2
name: interrupted
output: ..
task: dpo
model: ../base
revision: main
trust_remote_code: false
data:
  train:
    path: ../train.jsonl
  holdout: 6
  columns:
    prompt: prompt
    chosen: chosen
    rejected: rejected
  template: plain
  template_args: {}
  loss_on: last
  max_length: 64
  on_too_long: truncate
  on_bad_row: refuse
train:
  batch_size: 4
  steps: 8
  learning_rate: 0.01
  schedule: cosine
  warmup: "10%"
  weight_decay: 0.01
  clip: 1.0
  optimizer: adamw
  beta: 0.2
  seed: 0
eval:
  every: 4
  metric: loss
save:
  every: "10m"
  keep: 1
compute:
  device: cpu
  workers: auto
  precision: fp32
  engine: auto
  micro_batch_tokens: auto
  recompute: auto
  timeout: "10m"
env: {}
track: {}
