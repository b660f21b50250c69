"""From a job to its examples, with every default filled in. Loads no weights.

`inputs` is quick and needs no torch, so that most faults are refused at once; `examples` follows.
"""
