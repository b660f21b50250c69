"""`import`: a LLaMA-Factory YAML file or launch script becomes a job file. Nothing is executed."""
