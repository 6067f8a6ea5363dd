"""The first image and lock that a job gets are the ones that it, and its sweep, keep."""

from fetchml_ray.model.manifest import Manifest
from fetchml_ray.store.ledger import Ledger


def pin(ledger: Ledger, own: Manifest) -> None:
    """Stores what `own` has found, or corrects it to what was stored first."""
    with ledger.edit(own.id) as record:
        if own.sweep:
            with ledger.edit_sweep(own.sweep) as sweep:
                _agree(sweep.manifest, own)
        _agree(record.manifest, own)


def _agree(stored: Manifest, own: Manifest) -> None:
    stored.environment.lock = own.environment.lock = stored.environment.lock or own.environment.lock
    if stored.image and own.image:
        first = stored.image if stored.image.id else own.image
        stored.image.digest = own.image.digest = first.digest
        stored.image.id = own.image.id = first.id
