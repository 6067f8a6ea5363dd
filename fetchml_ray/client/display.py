"""Keeping a table up to date in a notebook, without holding up its kernel."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module

from fetchml_ray.client.tables import Table, as_html, as_text
from fetchml_ray.model.errors import FetchError


def in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def show_live(fetch: Callable[[], Table]) -> Callable[[], None]:
    """Returns a function that brings the display up to date at once."""

    def bundle(table: Table) -> dict[str, str]:
        return {"text/html": as_html(table), "text/plain": as_text(table)}

    shown, updating = fetch(), threading.Lock()
    if not in_notebook():
        print(as_text(shown))
        return lambda: None
    handle = import_module("IPython.display").display(bundle(shown), raw=True, display_id=True)

    def update() -> None:
        nonlocal shown
        with updating:
            if (table := fetch()) != shown:
                shown = table
                handle.update(bundle(table), raw=True)

    def follow() -> None:
        with suppress(FetchError):
            while not shown.final:
                time.sleep(1 + shown.total / 1000)
                update()

    threading.Thread(target=follow, daemon=True).start()
    return update
