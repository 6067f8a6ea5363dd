"""Making sure that an attempt is gone."""

import fcntl

from fetchml_ray.protocol.attempt_folder import AttemptFolder
from fetchml_ray.protocol.launch import Launch, Outcome
from fetchml_ray.runner.removal import remove_container
from fetchml_ray.system.files import locked, remove_tree
from fetchml_ray.system.processes import end_all, is_running


def confirm_gone(folder: AttemptFolder) -> Outcome | None:
    """Returns once nothing of the attempt runs, with its outcome if the keeper left one.

    Call it only when the lifeline is closed, for it waits for the keeper.
    """
    if not folder.lock.exists():
        return None
    with locked(folder.lock):
        if folder.outcome.exists():
            return Outcome.decode(folder.outcome.read_bytes())
        if folder.launch.exists():
            launch = Launch.decode(folder.launch.read_bytes())
            if launch.remove:
                remove_container(launch.remove, lambda: is_running(launch.argv))
            else:
                end_all(launch.folder, descendants=False)
    return None


def has_keeper(folder: AttemptFolder) -> bool:
    try:
        with folder.lock.open() as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def discard(folder: AttemptFolder) -> None:
    confirm_gone(folder)
    remove_tree(folder.path)
