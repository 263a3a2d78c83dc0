"""Plant each fault in three ranks under torchrun, and see whom `diagnose` names, with no options.

Run `nox -s drill`, or `nox -s drill -- sleep gil` for some cases. It fails if a name is wrong,
or if a hang is called healthy.
"""

import json
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ranks.rank_jobs import TIMEOUT, started, torchrun, wait_until

RANKS = 3
ON_NCCL = ("watchdog", "watchdog and faulthandler", "mismatch", "dead link")
HANGS = ("sleep", "busy", "gil", "skip", "extra", "worker", "sigstop", "poll", *ON_NCCL)
DEATHS = ("sigkill", "segfault", "exception", "exit")
SLOW = ("slow 1.5", "slow 3", "recompiles")
PIPELINES = ("pipeline", "uneven pipeline 1.5")
HEALTHY = ("rank 0 logs", "silence", "checkpoint", "even", *PIPELINES)
HEALTHY += ("evaluation", "frequent evaluation", "bar")
VERDICTS = "named right", "not named", "called healthy", "named wrong"
RIGHT, NOT_NAMED, CALLED_HEALTHY, WRONG = VERDICTS
_RUN = ("-m", "compile_safe_log", "run", "--log-dir=logs", "--flight-recorder=on")
_GIVE_UP_SECONDS = 60


class Outcome(NamedTuple):
    verdict: str  # the worst of all diagnoses, from the fault until after the job's end
    seconds: float | None  # from the fault to the first finding in a running job
    first: dict  # the first report with a finding, or else the last
    last: dict


def diagnose(folder, *options):
    words = ("-m", "compile_safe_log", "diagnose", "logs", "--json", *options)
    with started(folder, *words) as process:
        out, err = process.communicate(timeout=TIMEOUT)
    assert out, err
    return json.loads(out)


def judge(report, culprits):
    if not report["findings"]:
        return CALLED_HEALTHY if culprits else RIGHT
    named = report["findings"][0]["ranks"]
    if not culprits or (named != culprits and len(named) < RANKS):
        return WRONG
    return RIGHT if named == culprits else NOT_NAMED


def run(folder, case, rank, style, *options):
    culprits = [] if case in HEALTHY else [*range(RANKS)] if case == "dead link" else [rank]
    reports, seconds = [], None
    if case == "poll":  # nobody is known to wait, so the default would be five minutes
        options = options or ["--stalled-after=10"]
    words = torchrun(RANKS, *_RUN, Path(__file__).with_name("train.py"), case, rank, style)
    # Torch 2.9 leaves its own recorder off unless it is given a size.
    with started(folder, *words, GLOO_SOCKET_IFNAME="lo", TORCH_FR_BUFFER_SIZE="2000") as job:
        sign, count = ("started.*", RANKS) if case in HEALTHY + SLOW else ("struck", 1)
        wait_until(lambda: len(list(folder.glob(sign))) == count or job.poll() is not None)
        assert len(list(folder.glob(sign))) == count, job.communicate()[1]
        struck = time.monotonic()
        while job.poll() is None and (not culprits or time.monotonic() - struck < _GIVE_UP_SECONDS):
            report = diagnose(folder, *options)
            if report["findings"]:
                reports, seconds = [report], time.monotonic() - struck
                break
            time.sleep(0.5)
        else:
            reports = [report] if case in HANGS + SLOW and job.poll() is None else []
        if case in HANGS + SLOW and not case.startswith("watchdog"):
            job.terminate()
        if case == "sigstop":  # as torchrun would, half a minute later
            wait_until(lambda: any(each["sigterm_stack"] for each in diagnose(folder)["ranks"]))
            os.kill(int((folder / "struck").read_text()), signal.SIGKILL)
        job.communicate(timeout=TIMEOUT)
        assert culprits or job.returncode == 0
    reports.append(diagnose(folder, *options))
    judged = reports[:1] if case in SLOW else reports  # only a running job has a slow rank
    verdict = max((judge(report, culprits) for report in judged), key=VERDICTS.index)
    return Outcome(verdict, seconds, reports[0], reports[-1])


def _run_and_show(arguments):
    with tempfile.TemporaryDirectory() as folder:
        outcome = run(Path(folder), *arguments)
    when = "" if outcome.seconds is None else f" after {outcome.seconds:.1f} s"
    lines = [f"{arguments}: {outcome.verdict}{when}", outcome.first["summary"]]
    lines += [place["message"] for place in outcome.first["places"]]
    print("\n    ".join([*lines, f"at the end: {outcome.last['summary']}"]), flush=True)
    return outcome


def _styles(case):
    if case in ON_NCCL:
        return ["nccl"]
    if case in (*PIPELINES, "poll", "bar", "recompiles"):
        return ["plain"]
    return ["plain", "ddp", *["nccl"] * (case in ("sleep", "even", "evaluation", *SLOW))]


def main(cases):
    runs = [
        (case, rank, style)
        for case in cases
        for rank in ((0,) if case in (*HEALTHY, "dead link") else (0, 1))
        for style in _styles(case)
    ]
    with ThreadPoolExecutor(2) as pool:  # a hung job takes no CPU
        outcomes = dict(zip(runs, pool.map(_run_and_show, runs), strict=True))
    print(f"\n| Case | {' | '.join(map(str.capitalize, VERDICTS))} | Slowest |\n{'|---' * 6}|")
    for case in cases:
        own = [outcome for key, outcome in outcomes.items() if key[0] == case]
        counts = Counter(outcome.verdict for outcome in own)
        slowest = max(outcome.seconds or 0 for outcome in own)
        cells = [case, *(str(counts[verdict]) for verdict in VERDICTS)]
        print(f"| {' | '.join(cells)} | {f'{slowest:.1f} s' if slowest else ''} |")
    return any(outcome.verdict in (CALLED_HEALTHY, WRONG) for outcome in outcomes.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [*HANGS, *DEATHS, *SLOW, *HEALTHY]))
