"""Files become rows, rows a memory-mapped token cache, and the cache a plan of steps."""
