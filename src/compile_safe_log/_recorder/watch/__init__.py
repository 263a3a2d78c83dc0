"""What a process notes about itself, beside what the program records."""
