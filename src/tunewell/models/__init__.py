"""Finding, loading, adapting and saving models, and running them on a batch."""
