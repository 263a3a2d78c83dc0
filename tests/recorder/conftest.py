from ranks.rank_jobs import clean_slate  # noqa: F401
from recorder.made_up_rings import live_report, report  # noqa: F401
