"""Which rank and which launch this process belongs to."""
