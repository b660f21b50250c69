"""`load`, `predict`, `eval` and `chat`: a finished run or any model, on new rows."""
