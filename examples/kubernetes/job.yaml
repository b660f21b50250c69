# A support assistant, as LoRA on a small chat model.
name: support
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
data: {train: conversations.jsonl}
lora: {rank: 8}
ray: {cluster: ft}
track: {mlflow: true}
