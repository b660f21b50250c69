# Every weight of Llama 2, on 24 GPUs. The model is gated, so export HF_TOKEN first.
name: llama-full
model: meta-llama/Llama-2-7b-hf
data: {train: conversations.jsonl, template: llama2, max_length: 4096}
train: {batch_size: 192, epochs: 2, learning_rate: 2e-5, warmup: 3%, weight_decay: 0.1}
eval: {every: 200}
save: {every: 200, keep: 2}
compute: {deepspeed: zero3.json}
track: {wandb: llama-tuning}
env: {NCCL_DEBUG: INFO}
slurm:
  partition: gpu
  nodes: 3
  gpus_per_node: H100:8
  cpus_per_node: 12
  memory: 2000G
  time: 2-00:00:00
