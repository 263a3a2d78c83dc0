"""One log call: check it, then defer, drop or refuse it."""
