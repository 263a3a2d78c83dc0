"""Log calls under checkpoint, cond, a Function, a region or a backward."""
