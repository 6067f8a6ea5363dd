"""`python -m tests.simulation`: seeded storms on the simulated cluster. Exits 1 on a violation."""

import argparse
import sys
from collections import Counter
from multiprocessing import Pool

from tests.simulation.storm import storm


def summary(seed):
    try:
        world = storm(seed)
    except Exception as error:
        return seed, [f"the run itself failed: {error!r}"], Counter()
    counts = world.cluster.faults + Counter(world.promises.final.values())
    return (
        seed,
        world.promises.violations,
        counts + Counter(steps=world.steps, recoveries=world.recoveries),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument(
        "--show", type=int, metavar="SEED", help="run one, and print the driver's log"
    )
    asked = parser.parse_args()
    if asked.show is not None:
        world = storm(asked.show)
        print(*world.log, *world.promises.violations, sep="\n")
        return bool(world.promises.violations)
    totals, failed = Counter(), 0
    with Pool() as pool:
        seeds = range(asked.first, asked.first + asked.seeds)
        for seed, violations, counts in pool.imap_unordered(summary, seeds):
            totals, failed = totals + counts, failed + bool(violations)
            for violation in violations:
                print(f"seed {seed}: {violation}", flush=True)
    print(f"{asked.seeds} seeds, {failed} with a violation; {dict(totals)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
