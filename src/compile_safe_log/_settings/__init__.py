"""Every environment variable that the package reads, parsed and validated."""
