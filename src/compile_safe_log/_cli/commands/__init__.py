"""The subcommands. Each is a module with `register(subparsers)`."""
