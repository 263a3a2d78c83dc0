"""Bring records to each rank's file, and archive the files of earlier launches."""
