"""What the releases stored and offered, and the checks that it still holds.

Each folder under `releases/` was written by the commit that it is named after, through
`record_home` and `record_surface`. A failing check is mended in the code: recording again with
later code would pin nothing.
"""

from pathlib import Path

RELEASES = ("4f9fc53", "b7d6f8e")
"""Oldest first. The home of each must open."""
RELEASE = RELEASES[-1]
"""Programs that follow its manual must work, and its running jobs must outlast an upgrade."""


def recording(release):
    return Path(__file__).with_name("releases") / release
