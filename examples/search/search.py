"""Finds the help articles for a question: python search.py QUESTION"""

import csv
import sys
from pathlib import Path

import numpy as np

import tunewell

question = sys.argv[1]
with Path("train.csv").open() as file:
    articles = sorted({row["passage"] for row in csv.DictReader(file)})

# The embedder makes a shortlist. An application computes the articles' vectors only once.
embedder = tunewell.load("runs/embedder")
vectors = np.array([row["embedding"] for row in embedder.predict(articles, side="passage")])
(asked,) = embedder.predict([question], side="query")
shortlist = [articles[index] for index in np.argsort(-vectors @ asked["embedding"])[:3]]

# The reranker reads the question beside each of those.
reranker = tunewell.load("runs/reranker")
scores = reranker.predict([{"query": question, "passage": text} for text in shortlist])
for score, text in sorted(zip([row["value"] for row in scores], shortlist, strict=True))[::-1]:
    print(f"{score:6.2f}  {text}")
