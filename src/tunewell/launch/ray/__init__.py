"""Creates Ray clusters, locally or on Kubernetes, and submits runs to them and follows those."""
