from ranks.rank_jobs import clean_slate  # noqa: F401
