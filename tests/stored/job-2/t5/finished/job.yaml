version: 2
name: finished
output: ..
task: sft
model: ../base
revision: main
trust_remote_code: false
data:
  train:
    path: ../train.jsonl
  holdout: 6
  columns:
    prompt: prompt
    response: completion
  prompt_prefix: 'the day '
  template: plain
  template_args: {}
  loss_on: response
  max_length: 2048
  max_target_length: 512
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
