"""Whether a home encrypts beyond loopback. One from before TLS stays plain until it is told to."""

import json
from urllib.parse import urlsplit

from fetchml_ray.model.errors import Refused
from fetchml_ray.model.home import Home
from fetchml_ray.model.settings import Tls
from fetchml_ray.system.files import write_whole
from fetchml_ray.system.ports import is_loopback

_VERSION = 1


def choose(home: Home, settings: Tls) -> bool:
    """Decides for the next start, and records that. Having encrypted once makes it the default."""
    stored = _stored(home)
    default = stored["default"] if stored else not _may_have_listened(home)
    chosen = default if settings.wanted is None else settings.wanted
    record = {"version": _VERSION, "default": default or chosen, "chosen": chosen}
    if record != stored:
        write_whole(home.tls_choice, json.dumps(record))
    return chosen


def last_chosen(home: Home) -> bool:
    return bool(_stored(home).get("chosen"))


def _stored(home: Home) -> dict[str, bool]:
    try:
        record = json.loads(home.tls_choice.read_bytes())
        return {key: record[key] for key in ("version", "default", "chosen")}
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError):
        raise Refused(
            f"{home.tls_choice} is damaged; delete it, and set tls.enabled in {home.settings}"
        ) from None


def _may_have_listened(home: Home) -> bool:
    """Every driver leaves its lock file. Only one that was not stopped leaves its address."""
    if endpoint := home.endpoint():
        hosts = urlsplit(endpoint.address).hostname or "", endpoint.ray_address.rpartition(":")[0]
        return bool(endpoint.public) or not all(map(is_loopback, hosts))
    return (home.path / "driver.lock").exists()
