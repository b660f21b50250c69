version: 2
name: finished
output: ..
task: classify
model: ../base
revision: main
trust_remote_code: false
data:
  train:
    path: ../train.jsonl
  holdout: 6
  columns:
    text: text
    label: label
  labels:
  - high
  - low
  - mid
  label_type: single
  template: auto
  template_args: {}
  loss_on: response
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
  seed: 0
eval:
  every: 4
  metric: accuracy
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
