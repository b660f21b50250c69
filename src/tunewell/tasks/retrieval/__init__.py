"""Embedding models and rerankers, which both learn from queries and passages."""
