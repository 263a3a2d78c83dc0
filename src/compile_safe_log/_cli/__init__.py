"""The `compile-safe-log` command."""
