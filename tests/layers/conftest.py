from compile_support import clean_state  # noqa: F401
