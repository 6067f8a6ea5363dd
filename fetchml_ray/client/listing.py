"""Paging through jobs. It loads no models, so that `fetchml ls` starts fast."""

from collections.abc import Iterable
from typing import Any

from fetchml_ray.client.connection import Connection

_PAGE = 1000


def list_jobs(
    connection: Connection, states: Iterable[str], limit: int | None, **filters: str | None
) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    state = ",".join(states) or None
    while size := _PAGE if limit is None else min(_PAGE, limit - len(found)):
        before = found[-1]["id"] if found else None
        page = connection.get("jobs", False, state=state, limit=size, before=before, **filters)
        found += page
        if len(page) < size:
            break
    return found
