"""What the machine has, and the measured choice of how to compute on it."""
