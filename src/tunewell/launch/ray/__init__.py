"""Ray: clusters here and on Kubernetes, submitting a run, following it, and its driver there."""
