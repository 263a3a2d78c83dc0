"""Which calls are deferred, dropped or left native. Plain Python: nothing here imports torch."""
