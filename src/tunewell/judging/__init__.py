"""Whether a model is any good: intervals, the verdict, its mistakes, and two runs compared."""
