"""The job of a chaos run. It writes down where it ran and, twenty times a second, that it still does."""

import os
import re
import signal
import sys
import time
from pathlib import Path

seconds, code, stubborn = float(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "True"
attempt = os.environ["FETCH_ML_ATTEMPT"]
place = os.environ["FETCH_ML_RESULTS_DIR"] + Path("/proc/self/mountinfo").read_text()
node = re.search(r"/(head|worker)/home/node/", place)[1]
evidence = Path("evidence", f"{os.environ['FETCH_ML_JOB_ID']}.{attempt}").open("a", buffering=1)  # noqa: SIM115
evidence.write(f"start {time.time()} {node} {os.environ['FETCH_ML_GPU_IDS']}\n")

# The one that beats is detached and deaf, so it goes on unless fetchml really ends it.
if not os.fork():
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for _ in range(20 * 30):
        evidence.write(f"beat {time.time()}\n")
        time.sleep(0.05)
    os._exit(0)
if stubborn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
time.sleep(seconds)
Path(os.environ["FETCH_ML_RESULTS_DIR"], "attempt").write_text(attempt)
print(f"attempt: {attempt}")
evidence.write(f"end {time.time()} {code}\n")
os._exit(code)
