"""Branches, flags and counters that exist only for a log line."""
