"""The benchmark of compiled logging. `benchmarks/run.py` is its command."""
