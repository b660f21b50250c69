# BERT on 1,000 Yelp reviews, on one GPU of a Slurm cluster.
name: yelp
model: google-bert/bert-base-cased
data:
  train: {path: Yelp/yelp_review_full, limit: 1000}
  test: {path: Yelp/yelp_review_full, limit: 1000}
train: {batch_size: 60}
slurm:
  gpus_per_node: nvidia-rtx-a6000:1
  memory: 32G
  time: "1:00:00"
  setup: [module load python]
