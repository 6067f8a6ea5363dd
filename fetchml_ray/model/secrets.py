"""Picking out the values of the secrets that a job names."""

from collections.abc import Iterable, Mapping

from fetchml_ray.model.errors import Refused


def secrets_of(names: Iterable[str], known: Mapping[str, str]) -> dict[str, str]:
    try:
        return {name: known[name] for name in names}
    except KeyError as error:
        raise Refused(
            f"the secret {error.args[0]} has no value; set that variable and try again"
        ) from None
