"""What is recorded for one graph, and how the place that is being traced is read."""
