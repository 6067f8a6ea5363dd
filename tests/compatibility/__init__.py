"""What release 0.1.0 stored and offered, and the checks that it still holds.

All under `release/` was written by that release, through `record_home` and `record_surface`.
A failing check is mended in the code: recording again with later code would pin nothing.
"""

from pathlib import Path

RELEASE = "4f9fc53"
RECORDED = Path(__file__).with_name("release")
