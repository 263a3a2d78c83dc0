"""Say what went wrong in a job, from the rings of its ranks."""
