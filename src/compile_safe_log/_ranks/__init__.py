"""Ranks, launches and their log files. Nothing here imports torch at import time."""
