"""The release, for the build and for `--version`, which must work without an install."""

VERSION = "0.1.0"
