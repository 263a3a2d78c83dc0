"""Run deferred calls after the graph, from frames that stand in for their call sites.

The tracer writes each graph's calls down as a *plan*: JSON that holds one Python statement a call,
with the frames that it was made from. A plan is plain text, so that it survives in PyTorch's
caches of compiled bytecode. Statements read their values from the list `v`, and their helpers
from the module `k`.
"""
