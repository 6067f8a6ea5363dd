"""What was recorded against what is there now. Each function yields a line for each break."""

from itertools import zip_longest


def lost_values(then, now, at=""):
    """A mapping may have gained keys, at any depth. All else must be equal."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            if key in now:
                yield from lost_values(value, now[key], f"{at}.{key}")
            else:
                yield f"{at}.{key} is gone"
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from lost_values(*pair, f"{at}[{index}]")
    elif then != now or isinstance(then, bool) != isinstance(now, bool):
        yield f"{at} was {then!r:.300}, and is {now!r:.300}"


def lost_fields(then, now, at=""):
    """Both give a JSON type by path. Whether a field is null depends on the machine."""
    for path, kind in then.items():
        if path not in now:
            yield f"{at}: {path} is gone"
        elif "null" not in (kind, now[path]) and kind != now[path]:
            yield f"{at}: {path} was of type {kind}, and is of type {now[path]}"


def broken_calls(then, now, at=""):
    """Both give `KIND required` or `KIND optional` by name, in the order of declaration."""
    for name, old in then.items():
        if name not in now:
            yield f"{at}: {name} is gone"
        elif now[name] not in (old, old.replace("required", "optional")):
            yield f"{at}: {name} was {old}, and is {now[name]}"
    for name, new in now.items():
        if name not in then and new.endswith("required"):
            yield f"{at}: {name} is new and required"
    places = ([name for name in each if "positional" in each[name]] for each in (then, now))
    for old, new in zip_longest(*places):
        if old in now and old != new:
            yield f"{at}: {old} has moved"


def broken_requests(then, now, at=""):
    """Both give `required` or `optional` by path. A new optional object may require its own fields."""
    kept = {}
    for path, need in now.items():
        parent = path.rpartition(".")[0].replace("[]", "")
        if parent in ("", "$") or parent in (each.replace("[]", "") for each in then):
            kept[path] = need
    return broken_calls(then, kept, at)
