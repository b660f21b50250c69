"""Tasks that learn from rated answers: DPO and its relatives, KTO and reward models."""
