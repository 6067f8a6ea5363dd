"""`python -m tests.frameworks`: cuts each program at each file operation. Exits 1 on a fault."""

import argparse
import sys
import time
from collections import Counter
from contextlib import closing
from functools import partial
from multiprocessing import Pool

from tests.frameworks.cuts import Cut, cuts_of
from tests.frameworks.framework import Framework
from tests.frameworks.judge import Fault
from tests.frameworks.programs import PROGRAMS
from tests.frameworks.recorder import record
from tests.frameworks.recording import UNDISTURBED, Recording
from tests.frameworks.simulated_job import run_cut

_CUTS_IN_A_BATCH = 250
"""Each batch imports its framework anew."""


def framework_of(name, replay):
    return closing((Recording.load if replay else Framework)(PROGRAMS[name]))


def run_batch(replay, cuts):
    faults = []
    with framework_of(cuts[0].program, replay) as framework:
        recorded = Recording.load(framework.program).operations
        if Counter(o.kind for o in framework.operations) != Counter(o.kind for o in recorded):
            print(f"{cuts[0].program} does other operations than were recorded; use --record")
            faults.append("old recording")
        for cut in cuts:
            try:
                operation, fault = run_cut(framework, cut)
            except Exception as error:
                operation, fault = None, Fault("no verdict", f"the run itself failed: {error!r}")
            if fault:
                print(f"{cut} (at {operation}): {fault.kind}: {fault.detail}", flush=True)
                faults.append(fault.kind)
    return cuts[0].program, len(cuts), faults


def run_matrix(asked):
    began, batches = time.monotonic(), []
    for name in asked.programs:
        recorded = Recording.load(PROGRAMS[name]).operations
        cuts = cuts_of(PROGRAMS[name], recorded, asked.every_sync)
        count = -(-len(cuts) // _CUTS_IN_A_BATCH)
        batches += [cuts[first::count] for first in range(count)]
    totals, faults = Counter(), {name: Counter() for name in asked.programs}
    with Pool(asked.processes) as pool:
        for name, count, kinds in pool.imap_unordered(partial(run_batch, asked.replay), batches):
            totals[name] += count
            faults[name].update(kinds)
    for name, kinds in faults.items():
        print(f"{name}: {totals[name]} cuts, {kinds.total()} faults", dict(kinds) or "")
    failed = sum(kinds.total() for kinds in faults.values())
    print(f"{totals.total()} cuts, {failed} faults, in {time.monotonic() - began:.0f} s")
    if failed:
        print(f'To repeat one: make frameworks ARGS="{"--replay " * asked.replay}--show CUT"')
    return bool(failed)


def record_program(name):
    with framework_of(name, replay=False) as framework:
        recording = record(framework)
    return f"{name}: {len(recording.sequences)} runs and {len(recording.verdicts)} verdicts"


def list_operations(name):
    for entry in Recording.load(PROGRAMS[name]).sequences[UNDISTURBED].entries:
        size = "" if entry.content is None else f" ({len(entry.content)} bytes)"
        print(f"{name} rank {entry.operation.rank}: {entry.operation}{size}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", help=f"by default all: {' '.join(PROGRAMS)}")
    parser.add_argument("--replay", action="store_true", help="use recordings, and no framework")
    parser.add_argument("--every-sync", action="store_true", help="each cut with each kind of sync")
    parser.add_argument("--show", type=Cut.parse, metavar="CUT", help="run one, with its details")
    parser.add_argument("--record", action="store_true", help="make the recordings again")
    parser.add_argument("--list", action="store_true", help="print the recorded operations")
    parser.add_argument("--processes", type=int, help="by default one for each core")
    asked = parser.parse_args()
    asked.programs = asked.programs or list(PROGRAMS)
    if unknown := set(asked.programs) - PROGRAMS.keys():
        parser.error(f"there is no program {min(unknown)}; choose from {' '.join(PROGRAMS)}")
    if asked.show:
        with framework_of(asked.show.program, asked.replay) as framework:
            operation, fault = run_cut(framework, asked.show, show=print)
        print(f"cut at {operation}:", ": ".join(fault) if fault else "no fault")
        return bool(fault)
    if asked.record:
        with Pool(asked.processes) as pool:
            for line in pool.imap_unordered(record_program, asked.programs):
                print(line, flush=True)
    elif asked.list:
        for name in asked.programs:
            list_operations(name)
    else:
        return run_matrix(asked)
    return False


if __name__ == "__main__":
    sys.exit(main())
