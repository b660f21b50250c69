"""`merge`: a run of its own that folds an adapter into its base model and proves the result."""
