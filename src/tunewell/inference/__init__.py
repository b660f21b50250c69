"""`eval` and `predict`: a finished run or any model, on new rows."""
