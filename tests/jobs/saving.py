"""A job that uses its caches, and on SIGTERM saves by a rename from the temporary folder."""

SAVE_ON_SIGTERM = """
touch "$XDG_CACHE_HOME/a" "$HF_HOME/hub/a" "$HF_DATASETS_CACHE/a" "$PIP_CACHE_DIR/a" || exit 1
python3 -c '
import os, signal, sys, tempfile, time
def save(*_):
    time.sleep(0.2)
    os.replace(tempfile.mkstemp(dir=os.environ.get("FOLDER"))[1], "model.pt")
    print("saved")
    sys.exit()
signal.signal(signal.SIGTERM, save)
print("ready")
time.sleep(600)' | tee log
"""


def assert_saves_when_stopped(lab, **keys):
    folder = {} if "image" in keys else {"FOLDER": "/tmp"}
    job = lab.submit(SAVE_ON_SIGTERM, env=folder, stop={"grace": 600}, **keys)
    lab.printed(job, "ready").cancel()
    assert job.wait(60).state == "cancelled"
    assert (job.logs(), job.read("workspace/model.pt")) == ("ready\nsaved\n", b"")
