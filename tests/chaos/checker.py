"""Judging a storm by the six promises: what its jobs wrote down, against what fetchml says and kept."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from datetime import datetime

from tests.chaos.cluster import CPUS, NODE_TIMEOUT_S
from tests.chaos.evidence import Evidence
from tests.chaos.faults import Strike

_MLFLOW = {"succeeded": "FINISHED", "failed": "FAILED", "cancelled": "KILLED"}
_KEPT_FILE = re.compile(r"(?:recovered/attempt-\d+/)?(?:ranks/\d+/)?((?:results|workspace)/.+)")
_AFTERMATH_S = 10
"""A fault is felt for a while after it is mended."""
_FREED_WITHIN_S = 5


class Checker:
    def __init__(self, folder):
        self.folder, self.records = folder, json.loads((folder / "records.json").read_text())
        self.jobs, self.asked = self.records["jobs"], dict(self.records["asked"])
        self.strikes = [Strike(**each) for each in self.records["strikes"]]
        self.runs = defaultdict(list)
        for run in Evidence(folder / "evidence", self.records["devices"]).runs():
            self.runs[run.job].append(run)
        self.checked = Counter()
        """How much each check had to go on."""

    def violations(self):
        found = list(self._about_sweeps())
        found += self._about_the_cluster()
        for id in self.asked.keys() & self.jobs.keys():
            found += [(promise, f"job {id}: {text}") for promise, text in _Job(self, id).problems()]
        return [f"promise {promise}: {text}" for promise, text in sorted(set(found))]

    def state(self, id):
        return self.jobs[id]["manifest"]["state"]

    def during(self, began, ended):
        return [s for s in self.strikes if s.began < ended and began < s.ended + _AFTERMATH_S]

    def _about_sweeps(self):
        """It also adds the trials to what was asked for."""
        for id, plan in self.records["asked_sweeps"].items():
            if not (sweep := self.records["sweeps"].get(id)):
                yield 2, f"sweep {id} was accepted, and is lost"
                continue
            values = {each["id"]: each["params"]["seconds"] for each in sweep["trials"]}
            for trial, seconds in values.items():
                self.asked[trial] = plan | {"params": plan["params"] | {"seconds": seconds}}
            if sweep["state"] == "running" or sorted(values.values()) != sorted(plan["grid"]):
                yield 2, f"sweep {id} is {sweep['state']}, with the trials {values}"
            scores = {
                trial: values[trial] + 1000 * self.runs[trial][-1].attempt
                for trial in values
                if self.state(trial) == "succeeded" and self.runs[trial]
            }
            if scores.get(sweep["best"], 0) < max(scores.values(), default=0) and (
                not sweep["best"] or self.state(sweep["best"]) != "cancelled"
            ):
                yield 3, f"sweep {id} does not name its best trial"

    def _about_the_cluster(self):
        records, known = self.records, self.jobs.keys() | self.runs.keys()
        yield from (
            (2, f"job {id} was accepted, and is lost") for id in self.asked - self.jobs.keys()
        )
        yield from (
            (3, f"job {id} exists, and nobody asked for it") for id in known - self.asked.keys()
        )
        yield from ((1, f"{each} is left behind") for each in records["left"])
        yield from ((5, f"job {id} was not told why") for id in records["unexplained"])
        problems = records["problems"] + records["status"]["problems"]
        problems += [
            f"{node['name']} is well, and still {node['state']}: {node['problem']}"
            for node in records["status"]["nodes"]
            if node["state"] != "ready"
        ]
        yield from ((6, each) for each in problems)
        yield from self._overbooking()

    def _overbooking(self):
        changes = []
        for run in (run for id in self.asked for run in self.runs[id]):
            share = min(1, self.asked[run.job]["gpus"])
            for what, amount, room in [("the CPUs", self.asked[run.job]["cpus"], CPUS)] + [
                (f"GPU {card}", share, 1) for card in run.start["gpus"]
            ]:
                place = f"{what} of {run.host}"
                changes += [(run.first, amount, place, room, run.job)]
                changes += [(run.last + 1e-6, -amount, place, room, run.job)]
        held = Counter()
        for _, amount, place, room, job in sorted(changes):
            held[place] += amount
            if held[place] > room and amount > 0:
                yield 1, f"job {job} started on {place} while another still ran in its slot"


class _Job:
    def __init__(self, checker, id):
        self.checker, self.id, self.checked = checker, id, checker.checked
        self.asked, self.runs, record = checker.asked[id], checker.runs[id], checker.jobs[id]
        self.manifest, self.events, self.error = (
            record[k] for k in ("manifest", "events", "error")
        )
        self.state, self.attempts = self.manifest["state"], self.manifest["attempts"]
        self.last_runs = [run for run in self.runs if run.attempt == len(self.attempts)]
        self.folder = checker.folder / "runs" / id
        self.files = _digests(self.folder)

    def problems(self):
        yield from ((1, each) for each in self._outliving())
        if self.state not in _MLFLOW:
            yield 2, f"it is still {self.state} ({self.manifest['message']})"
            return
        for promise, check in (
            (2, self._final_states),
            (2, self._lost_files),
            (3, self._wrong_files),
            (3, self._logs),
            (3, self._what_ran),
            (3, self._outcome),
            (3, self._mlflow),
            (4, self._slots),
            (5, self._what_it_found),
            (6, self._faults_of_others),
        ):
            yield from ((promise, each) for each in check())

    def _outliving(self):
        final_at = _moment(self.manifest["finished_at"])
        for run in self.runs:
            if len(run.of_kind("start")) > 1:
                yield f"attempt {run.attempt} was started twice"
            if any(each.attempt > run.attempt and each.first <= run.last for each in self.runs):
                yield f"attempt {run.attempt} ran at once with a later one"
            if final_at and run.last > final_at:
                yield f"it ran on for {run.last - final_at:.1f} s after it was final"

    def _final_states(self):
        told = [event["kind"] for event in self.events if event["kind"] in _MLFLOW]
        seen = self.checker.records["seen_final"].get(self.id, [self.state])
        if not told == seen == [self.state]:
            yield f"it is {self.state}, its events say {told}, and `ls` has said {seen}"

    def _lost_files(self):
        """A version may also go by being replaced, in the same attempt or in one that was given it."""
        if self.error or any(attempt["owed"] for attempt in self.attempts):
            yield f"its files cannot all be had ({self.error or 'a node owes some'})"
        kept = set(self.files.values())
        for run in self.runs:
            later = [each for each in self.runs if each.attempt > run.attempt]
            newest = {note["path"]: note["digest"] for note in run.of_kind("saved")}
            begun = {note["path"]: note["digest"] for note in run.of_kind("saving")}
            for path, digest in newest.items():
                versions, name = {digest, begun[path]}, path.removeprefix("results/")
                is_replaced = any(
                    each.start["found"].get(name) in versions
                    and any(note["path"] == path for note in each.of_kind("saving"))
                    for each in later
                )
                if not (versions & kept or is_replaced):
                    yield f"the last {path} of attempt {run.attempt} is lost"

    def _wrong_files(self):
        written = {(n["path"], n["digest"]) for run in self.runs for n in run.of_kind("saving")}
        for path, digest in self.files.items():
            if match := _KEPT_FILE.fullmatch(path):
                self.checked["kept files"] += 1
                if (match[1], digest) not in written:
                    yield f"{path} is not a file that it wrote"
        results = self.manifest["results"] or {"hashes": {}, "complete": True}
        for path, digest in results["hashes"].items():
            if self.files.get(path) != digest:
                yield f"{path} is not as its manifest says"
        for run in self.last_runs if self.state == "succeeded" else ():
            newest = {note["path"]: note["digest"] for note in run.of_kind("saved")}
            if not newest.items() <= results["hashes"].items():
                yield f"it succeeded, and its results lack files of rank {run.rank}"
        stored = self.folder / "manifest.json"
        if not stored.exists() or json.loads(stored.read_text()) != self.manifest:
            yield "its manifest.json differs from the ledger"

    def _logs(self):
        for run in self.runs:
            rank = f".rank-{run.rank}" * (self.asked["nodes"] > 1)
            logs = self.folder.glob(f"**/logs/attempt-{run.attempt}{rank}.log")
            said = "".join(f"{note['line']}\n" for note in run.of_kind("said"))
            self.checked["logs"] += 1
            is_told = any(
                re.match(rf"attempt {run.attempt}\b.*the log lacks", notice)
                for notice in self.manifest["notices"]
            )
            kept = max((log.read_text() for log in logs), key=len, default="")
            is_cut = is_told or (said.startswith(kept) and self._died_with_its_keeper(run))
            if not (kept.startswith(said) or is_cut):
                yield f"the log of attempt {run.attempt} is not whole, and nothing says so"

    def _died_with_its_keeper(self, run):
        """Output passes through the keeper, so the last line can die with that."""
        reason = self.attempts[run.attempt - 1]["tasks"][run.rank]["reason"]
        kinds = "killed keeper", "death of the head", "death of a worker", "frozen worker"
        strikes = self.checker.during(run.last, run.last + 1)
        return reason and any(each.kind in kinds and each.host == run.host for each in strikes)

    def _what_ran(self):
        if self.asked["user"] != "admin" and self.manifest["user"] != self.asked["user"]:
            yield f"it is recorded as {self.manifest['user']}'s"
        for run in self.runs:
            attempts = self.attempts[run.attempt - 1 : run.attempt]
            tasks = [each["tasks"][run.rank] for each in attempts]
            recorded = [(t["hostname"], [gpu["index"] for gpu in t["gpus"]]) for t in tasks]
            if recorded != [(run.host, run.start["gpus"])]:
                yield f"attempt {run.attempt} did not run where its manifest says"
            if not run.start["params"] == self.asked["params"] == self.manifest["params"]:
                yield f"attempt {run.attempt} ran with other parameters"
            for what in ("code", "package", "data"):
                if run.start[what] != self.asked[what]:
                    yield f"attempt {run.attempt} ran with another {what}: {run.start[what]}"
            if run.start["package"] != self.manifest["environment"]["packages"].get("stamp"):
                yield "its manifest does not name the package that it had"

    def _outcome(self):
        codes = [run.code for run in self.last_runs]
        if self.state == "succeeded":
            if (codes, self.manifest["exit_code"]) != ([0] * self.asked["nodes"], 0):
                yield f"it succeeded, and its last attempt ended with {codes}"
            score = self.asked["params"]["seconds"] + 1000 * len(self.attempts)
            has_whole_log = not any("the log lacks" in each for each in self.manifest["notices"])
            if has_whole_log and self.manifest["metrics"].get("score") != score:
                yield f"its score is {score}, and its metrics are {self.manifest['metrics']}"
        elif self.manifest["reason"] == "exit_code" and self.manifest["exit_code"] not in codes:
            yield f"it failed with {self.manifest['exit_code']}, and had ended with {codes}"

    def _mlflow(self):
        if not (self.asked["mlflow"] and (self.attempts or self.manifest["tracking"])):
            return
        self.checked["MLflow runs"] += 1
        tag = {"key": "fetchml.id", "value": self.id}
        found = [run for run in self.checker.records["mlflow"] if tag in run["data"]["tags"]]
        if (states := [run["info"]["status"] for run in found]) != [_MLFLOW[self.state]]:
            yield f"it is {self.state}, and its runs in MLflow are {states}"
        metrics = {point["key"] for run in found for point in run["data"].get("metrics", ())}
        if lacking := {n["metric"] for run in self.runs for n in run.of_kind("logged")} - metrics:
            yield f"MLflow lacks what it was told: {lacking}"

    def _slots(self):
        """While storage is out no result can be moved, so a slot that waited for that would stay taken.

        Until a slot is granted, other nodes go on preparing the job. No slot waits for those.
        """
        held_on = []
        for event in self.events:
            if event["kind"] in ("placed", "ended", "withdrawn"):
                words = re.findall(r"[\w-]+", f"{event['node']} {event['message']}")
                held_on = words if event["kind"] == "placed" else []
            elif event["kind"] == "preparing" and event["node"] in held_on:
                yield f"it held a slot while {event['message']}"
        freed = {e["attempt"]: e["at"] for e in self.events if e["kind"] == "ended"}
        for run in self.runs if self.asked["nodes"] == 1 else ():
            strikes = [each for each in self.checker.during(run.last, run.last) if each.hit]
            for outage in (each for each in strikes if "storage" in each.kind):
                if run.code is None or run.last > outage.ended - _FREED_WITHIN_S:
                    continue
                others = self.checker.during(run.last, outage.ended)
                if freed.get(run.attempt, outage.ended) < outage.ended:
                    self.checked["slots freed while storage was out"] += 1
                elif not any(each.host in (run.host, "head") for each in others):
                    yield f"attempt {run.attempt} held its slot until storage was back"

    def _what_it_found(self):
        """An attempt starts from whole files of its own, and after those that it waits for."""
        checker, parents = (
            self.checker,
            [*self.asked["after"], *filter(None, [self.asked["input"]])],
        )
        for run in self.runs:
            earlier = (each for each in self.runs if each.attempt < run.attempt)
            written = {(n["path"], n["digest"]) for each in earlier for n in each.of_kind("saving")}
            self.checked["files that were resumed from"] += len(run.start["found"])
            if not {(f"results/{n}", d) for n, d in run.start["found"].items()} <= written:
                yield f"attempt {run.attempt} started from files that it had not written"
            for parent in [*parents, *self.asked["after_any"]]:
                is_early = any(each.last > run.first for each in checker.runs[parent])
                if is_early or (parent in parents and checker.state(parent) != "succeeded"):
                    yield f"it did not wait for {parent}"
            if parent := self.asked["input"]:
                self.checked["inputs"] += 1
                if run.start["earlier"] != checker.jobs[parent]["manifest"]["results"]["hashes"]:
                    yield f"its input is not what {parent} kept"
        if self.manifest["reason"] == "exit_code" and "code 3" not in self.manifest["message"]:
            yield f"it is not told why it failed: {self.manifest['message']}"

    def _faults_of_others(self):
        checker, reason = self.checker, self.manifest["reason"]
        if reason == "exit_code":
            is_own = len({run.attempt for run in self.runs if run.code}) > self.asked["retries"]
        elif reason == "dependency_failed":
            parents = [*self.asked["after"], *filter(None, [self.asked["input"]])]
            is_own = any(checker.state(parent) != "succeeded" for parent in parents)
        else:
            cancels = (each.job for each in checker.strikes if each.kind == "cancel")
            is_own = self.state == "succeeded" or (reason == "cancelled" and self.id in cancels)
        if not is_own:
            yield f"it is {self.state} for no fault of its own: {self.manifest['message']}"
        for attempt in self.attempts:
            if not self._is_explained(attempt):
                yield f"attempt {attempt['number']} met no fault, and: {attempt['message']}"
        for strike in (each for each in checker.strikes if each.hit and each.host == "head"):
            if strike.kind in ("death of the head", "upgrade", "killed driver"):
                self.checked[f"tasks that ran to their end through: {strike.kind}"] += sum(
                    run.first < strike.began < run.last
                    and self.attempts[run.attempt - 1]["reason"] in (None, "exit_code")
                    for run in self.runs
                )

    def _is_explained(self, attempt):
        match attempt["reason"]:
            case None | "cancelled":
                return True
            case "exit_code":
                return any(run.code for run in self.runs if run.attempt == attempt["number"])
            case "preempted":
                return self.asked["preemptible"]
            case "supervisor_lost" | "node_lost":
                hosts = {task["hostname"] for task in attempt["tasks"]}
                span = _moment(attempt["placed_at"]), _moment(attempt["finished_at"])
                strikes = self.checker.during(*span)
                is_struck = any(
                    each.fatal and (each.job == self.id if each.job else each.host in hosts)
                    for each in strikes
                )
                return is_struck or (hosts != {"head"} and self._had_no_renewal(strikes, hosts))
        return False

    def _had_no_renewal(self, strikes, hosts):
        """Whether short faults have added up to the length of a lease."""
        began = ended = 0
        for strike in sorted(strikes, key=lambda each: each.began):
            if strike.driver_away or (strike.host in hosts and strike.job in (None, self.id)):
                began = began if strike.began < ended + _AFTERMATH_S / 2 else strike.began
                ended = max(ended, strike.ended)
                if ended - began > NODE_TIMEOUT_S - _AFTERMATH_S / 2:
                    return True
        return False


def _digests(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(f.relative_to(folder)): hashlib.sha256(f.read_bytes()).hexdigest() for f in files}


def _moment(text):
    return text and datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
