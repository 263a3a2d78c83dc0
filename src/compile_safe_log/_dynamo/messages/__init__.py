"""Values that are computed only for a log line."""
