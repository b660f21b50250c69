"""`sweep`: ordinary runs of one job, with other values for some keys, and the best of them."""
