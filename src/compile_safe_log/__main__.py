"""`python -m compile_safe_log`, which is also how torchrun starts the command."""

import sys

from compile_safe_log._cli import main

if __name__ == "__main__":
    sys.exit(main())
