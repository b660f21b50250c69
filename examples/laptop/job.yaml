# A classifier for 42 topics, on rows that are tokenized already.
name: topics
model: microsoft/deberta-base
data:
  train: paragraphs     # a DatasetDict from save_to_disk; its validation and test splits are used
  labels: labels.json   # {"archaeology": 0, "architecture": 1, ...}
eval: {every: 5000}
save: {every: 5000, keep: 2}
track: {tensorboard: true}
hub: {repo: me/topics, every_save: true}
