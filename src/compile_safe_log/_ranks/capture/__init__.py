"""Bring stdout, stderr and warnings to the rank's file, and keep the console to the listed ranks.

The rank stores Python's writes and sends them to the console itself, so they fail, block and arrive
as they would have. Only what is written to descriptors 1 and 2 goes through the relay process.
"""
