# LoRA on all chips of a TPU host. Gemma is gated, so export HF_TOKEN first.
name: gemma-dolly
model: google/gemma-2b
data:
  train: databricks/databricks-dolly-15k
  template: instruction-answer
  loss_on: all
  max_length: 1024
lora: {rank: 8, targets: [k_proj, v_proj]}
train: {batch_tokens: 65536, epochs: 3, optimizer: adafactor}
compute: {device: xla, precision: bf16}
