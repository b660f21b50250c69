"""`serve`: one model behind OpenAI's routes and those of Text Embeddings Inference."""
