version: 1
name: interrupted
output: ..
task: sft
model: ../base
revision: main
trust_remote_code: false
data:
  train:
    path: ../docs/*.txt
  holdout: 3
  columns:
    text: text
  template: auto
  template_args: {}
  loss_on: response
  max_length: 8
  on_too_long: truncate
  on_bad_row: refuse
train:
  batch_size: 3
  steps: 4
  learning_rate: 0.01
  schedule: cosine
  warmup: "10%"
  weight_decay: 0.01
  clip: 1.0
  optimizer: adamw
  dropout: 0.0
  seed: 0
eval:
  every: 2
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
