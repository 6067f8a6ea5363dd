"""Dealing faults while jobs come in, and waiting for the calm afterwards."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.chaos.cluster import NAMES, patiently
from tests.chaos.faults import KINDS, Faults, Strike
from tests.chaos.workload import SEARCH_TRIALS, Workload
from tests.lab import until

_OPEN_JOBS = 14
_IN_SEARCHES = 0.6
"""The share of the jobs that are short trials of large sweeps."""
_LONGEST_GAP_S = 4.5
"""Between two faults. They come sooner if the jobs get ahead of them."""
_WITHOUT_STORAGE = 0.1
"""The share of the jobs that come before the setting `storage`."""
_FINAL = ("succeeded", "failed", "cancelled")
_CALM_S = 120


def shuffled_decks(count, chance, kinds):
    """Each kind is in every deck, so that each occurs."""
    deck, cards = [name for name in kinds for _ in range(KINDS[name].cards)], []
    while len(cards) < count:
        cards += chance.sample(deck, len(deck))
    return cards[:count]


class Storm:
    def __init__(self, cluster, seed, limit_s, seconds=None):
        self.cluster, self._chance = cluster, random.Random(f"faults {seed}")
        self.workload = Workload(cluster, random.Random(f"jobs {seed}"), seconds)
        self._faults = Faults(cluster, self.workload, self._chance)
        self.strikes, self._cards, self._busy = [], [], set()
        self.seen_final, self.unexplained = {}, set()
        """What `ls` said along the way: final states, and jobs that waited or failed with no message."""
        self.problems = self._faults.problems
        self._over, self._began = threading.Event(), time.time()
        self._limit_s, self._ended = limit_s, 0

    def run(self, jobs, faults, kinds):
        self._cards = shuffled_decks(faults, self._chance, kinds)
        with ThreadPoolExecutor(len(KINDS) + 20) as threads:
            try:
                helpers = [threads.submit(self._feed, jobs, faults), threads.submit(self._watch)]
                self._deal(threads, jobs / max(1, faults), helpers)
                helpers[0].result()
                self._wait_for_calm()
            finally:
                self._over.set()
            helpers[1].result()

    def say(self, text):
        print(f"{time.time() - self._began:4.0f} s, {self._ended} jobs ended: {text}")

    def _deal(self, threads, jobs_per_fault, helpers):
        """A fault that misses goes back into the deck."""
        playing, last, dealt = {}, time.monotonic(), 0
        while self._cards or playing:
            time.sleep(self._chance.uniform(0.2, 1))
            for helper in filter(lambda each: each.done(), helpers):
                helper.result()
            for future in [each for each in playing if each.done()]:
                strike, needs = playing.pop(future)
                self._busy -= needs
                if not future.result():
                    self._cards.insert(3, strike.kind)
                    dealt -= 1
            if self._is_out_of_time():
                self._cards.clear()
            is_late = time.monotonic() - last > _LONGEST_GAP_S
            is_due = is_late or 1.15 * self._ended > dealt * jobs_per_fault
            if is_due and (card := self._playable()):
                strike, needs = card
                self._busy |= needs
                playing[threads.submit(self._play, strike)] = card
                last, dealt = time.monotonic(), dealt + 1

    def _playable(self):
        for name in self._cards:
            for host in self._chance.sample(KINDS[name].hosts, len(KINDS[name].hosts)):
                if not (needs := {each.format(host) for each in KINDS[name].needs}) & self._busy:
                    self._cards.remove(name)
                    return Strike(name, host), needs
        return None

    def _play(self, strike):
        self.strikes.append(strike)
        strike.hit = bool(KINDS[strike.kind].strike(self._faults, strike))
        strike.ended = time.time()
        if strike.hit:
            about = filter(None, [strike.kind, strike.host, strike.job, strike.detail])
            self.say(f"{', '.join(about)}, for {strike.ended - strike.began:.0f} s")
        return strike.hit

    def _feed(self, jobs, faults):
        cluster, workload, searches = self.cluster, self.workload, 0
        cluster.configure(storage=None)
        while workload.size < jobs or sum(each.hit for each in self.strikes) < faults:
            status = cluster.status()
            self._ended = sum(status["jobs"].get(state, 0) for state in _FINAL)
            if not status["storage"] and self._ended >= jobs * _WITHOUT_STORAGE:
                cluster.configure(storage=cluster.storage.address)
            open_jobs = {
                each["name"]: each["waiting"] + each["running"] for each in status["queues"]
            }
            is_due = searches * SEARCH_TRIALS < _IN_SEARCHES * min(jobs, workload.size) - 1
            if is_due and open_jobs["search"] < SEARCH_TRIALS / 4 and jobs > SEARCH_TRIALS:
                workload.submit_search()
                searches += 1
            elif open_jobs["default"] < _OPEN_JOBS:
                workload.submit_next()
            else:
                time.sleep(1)
            if self._over.is_set() or self._is_out_of_time():
                return

    def _is_out_of_time(self):
        return time.time() > self._began + self._limit_s

    def _watch(self):
        while not self._over.wait(3):
            self._start_the_head_if_it_died()
            for job in self.cluster.client().connection.glance("jobs?limit=100") or ():
                if job["state"] in _FINAL or job["id"] in self.seen_final:
                    self.seen_final.setdefault(job["id"], set()).add(job["state"])
                if job["state"] in ("queued", "failed") and not job["message"]:
                    self.unexplained.add(job["id"])

    def _start_the_head_if_it_died(self):
        if not self.cluster.hosts.head.client.connection.is_up() and not any(
            each.kind == "death of the head" and not each.ended for each in self.strikes
        ):
            self.strikes.append(strike := Strike("unasked death of the head", "head"))
            self.say(problem := "Ray on the head has died by itself")
            self.problems.append(problem)
            self.cluster.keep_logs("head")
            self.cluster.power_on("head")
            strike.ended, strike.fatal, strike.driver_away = time.time(), True, True

    def _wait_for_calm(self):
        """If it does not come, the checker says what is open."""
        client = self.cluster.client()

        def is_calm():
            time.sleep(1)
            status = self.cluster.status()
            sweeps = [each["state"] for each in patiently(lambda: client.connection.get("sweeps"))]
            is_busy = status["jobs"]["queued"] or status["jobs"]["running"] or "running" in sweeps
            states = [each["state"] for each in status["nodes"]]
            return states == ["ready"] * len(NAMES) and not (is_busy or status["problems"])

        self.say("no more faults come")
        with suppress(AssertionError):
            until(is_calm, _CALM_S)
