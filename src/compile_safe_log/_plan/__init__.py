"""Plans: the calls that a graph owes, written down while it is traced and made after it has run.

The tracer builds a plan from `nodes`. `text` stores it as JSON that holds one Python statement for
each step, with the frames that it was made from, so that it survives in PyTorch's caches of
compiled code. `runner` makes the calls. Nothing here imports torch.
"""
