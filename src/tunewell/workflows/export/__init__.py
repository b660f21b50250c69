"""`export`: a model in another format, checked against the trained one before it is kept."""
