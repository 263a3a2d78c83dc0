"""State that the graph never reads: flags, counters, meters and histories. The plan owns it.

A read of such state is a host value, and a write is a step, so there is no guard on its value or
its length. If the program uses the value, or Dynamo reaches the state, all is handed back to it.
"""
