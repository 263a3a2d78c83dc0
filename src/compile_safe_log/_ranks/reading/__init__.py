"""Find a run's files, read them, and merge them."""
