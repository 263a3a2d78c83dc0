"""Guess what exists only for a log line. A guess chooses what is tried, and proves nothing."""
