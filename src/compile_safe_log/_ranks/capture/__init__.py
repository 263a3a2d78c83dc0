"""Bring stdout, stderr and warnings to the rank's file, and keep the console to the listed ranks.

Python's writes are caught in the process, and stored before they return. Descriptors 1 and 2 lead
to a relay process, which needs no GIL of the rank's and outlives it.
"""
