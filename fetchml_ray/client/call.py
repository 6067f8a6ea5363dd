"""Runs a pickled function as a job. It is copied into the job's code, so it imports nothing of ours."""

from __future__ import annotations

import ast
import json
import numbers
import os
import pickle
import sys
import traceback
from pathlib import Path
from typing import Any


def _params(arguments: list[str]) -> dict[str, Any]:
    triples = (arguments[at : at + 3] for at in range(0, len(arguments), 3))
    return {name: text if flag == "-r" else ast.literal_eval(text) for flag, name, text in triples}


def _plain(value: Any) -> Any:
    """Converts an array or tensor that holds one value to that value."""
    is_scalar = hasattr(value, "item") and set(getattr(value, "shape", [0])) <= {1}
    return value.item() if is_scalar and hasattr(value, "dtype") else value


def _report(value: Any, metric: str | None) -> None:
    """A returned number is the sweep's metric, and the numbers of a returned dict are metrics."""
    found = value if isinstance(value, dict) else {metric: value} if metric else {}
    plain = {str(name): _plain(each) for name, each in found.items()}
    numeric = {name: float(each) for name, each in plain.items() if isinstance(each, numbers.Real)}
    with Path(os.environ["FETCH_ML_METRICS_FILE"]).open("a") as file:
        file.write(f"{json.dumps(numeric)}\n")


def main() -> None:
    here, results = Path(__file__).resolve().parent, Path(os.environ["FETCH_ML_RESULTS_DIR"])
    (results / "error.txt").unlink(missing_ok=True)
    about, running = json.loads((here / "call.json").read_text()), "{}.{}".format(*sys.version_info)
    if about["python"] != running:
        sys.exit(
            f"the function comes from Python {about['python']}, and the job has Python {running}. A function "
            f'cannot move between versions: pass environment={{"python": "{about["python"]}"}} with its '
            "packages, or an image with that version."
        )
    sys.path[:0] = [str(Path.cwd()), str(here.parent)]
    sys.path.insert(0, str(here / "vendor"))
    import cloudpickle

    try:
        function, args, kwargs = pickle.loads((here / "call.pkl").read_bytes())
        value = function(*args, **kwargs, **_params(sys.argv[1:]))
        (results / "return.pkl").write_bytes(cloudpickle.dumps(value))
    except Exception as error:
        lines = traceback.format_exception(
            type(error), error, error.__traceback__ and error.__traceback__.tb_next
        )
        (results / "error.txt").write_text("".join(lines), errors="replace")
        sys.exit("".join(lines).rstrip())
    _report(value, about["metric"])


if __name__ == "__main__":
    main()
