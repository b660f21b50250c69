# An embedding model that finds the passage for a query.
name: search
model: sentence-transformers/all-MiniLM-L6-v2
data: {train: pairs.jsonl}
ray: {cluster: ft}
track: {mlflow: true}
