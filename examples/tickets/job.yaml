# Routes support tickets to one of five teams.
# The 120 tickets in train.csv are invented: a language model wrote and labelled them.
model: sentence-transformers/all-MiniLM-L6-v2
data:
  train: train.csv
  holdout: 20
