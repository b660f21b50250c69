"""Turns a job into tokenized examples and fills in its defaults, without loading weights.

`inputs` is quick and needs no torch, so that most faults are refused at once; `examples` follows.
"""
