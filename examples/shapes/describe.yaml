model: HuggingFaceTB/SmolVLM-256M-Instruct
task: sft
data:
  train: shapes/train
  holdout: 0
  prompt_prefix: Which shape is this?
  image_args: {do_image_splitting: false}  # one tile for each image, which suits a CPU
lora: {}
train: {epochs: 1, batch_size: 2}
