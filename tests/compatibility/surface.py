"""Describing what the installed version offers to scripts, job files, shells and old clients."""

import enum
import inspect
import json
import re
from functools import cached_property
from typing import Literal, get_args, get_origin

import httpx
import typer
from pydantic import BaseModel

import fetchml_ray
from fetchml_ray.api.app import make_app
from fetchml_ray.cli.main import app
from fetchml_ray.client.job_list import JobList
from fetchml_ray.client.users import Users
from fetchml_ray.model.settings import Settings
from tests.compatibility.asking import USER, ask
from tests.lab import GATE, until, write
from tests.projects import serving

_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_KEYED_BY_MACHINE = {"packages", "nodes", "usage", "variables"}
"""Objects whose keys are data, and differ from one machine or moment to the next."""
_OUR_VARIABLES = ("FETCH_ML_", "MASTER_", "NODE_RANK", "PET_")
_TRAIN = {
    "fetchml.yaml": """\
        command: sh train.sh {lr}
        params: {lr: 0.5}
        snapshot: ./data
        runtime: process
        nodes: 1
        resources: {gpus: 0.5, memory: 1GB}
        metrics: {patterns: {loss: 'loss: (\\S+)'}}
        """,
    "data/words.txt": "data\n",
    "train.sh": 'echo "loss: $1"; env > "$FETCH_ML_RESULTS_DIR/variables"\n',
}


def _need(required):
    return "required" if required else "optional"


def arguments(function):
    return {
        name: f"{each.kind.name.lower()} "
        + _need(each.default is each.empty and not each.kind.name.startswith("VAR"))
        for name, each in inspect.signature(function).parameters.items()
        if name != "self"
    }


def _members(cls):
    """Those that this package defines, and not those of pydantic or of Python."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("fetchml_ray")]
    for name in sorted({name for base in own for name in vars(base) if not name.startswith("_")}):
        member = inspect.getattr_static(cls, name)
        if isinstance(member, property | cached_property):
            yield name, "property"
        elif isinstance(member, classmethod | staticmethod):
            yield name, "class method"
        elif inspect.isfunction(member):
            yield name, "method"


def python_api():
    """What each name is, and the arguments of each that can be called."""
    names, calls = {}, {}
    exported = {name: getattr(fetchml_ray, name) for name in fetchml_ray.__all__}
    exported |= {"Client.users": Users, "Client.jobs()": JobList}
    for name, thing in exported.items():
        if not inspect.isclass(thing):
            names[name], calls[name] = "function", arguments(thing)
            continue
        names[name] = "class"
        for other, base in {**exported, "Exception": Exception, "str": str}.items():
            if inspect.isclass(base) and base is not thing and issubclass(thing, base):
                names[f"{name}({other})"] = "subclass"
        if issubclass(thing, enum.Enum):
            names |= {f"{name}.{key}": each.value for key, each in thing.__members__.items()}
        for member, kind in _members(thing):
            names[f"{name}.{member}"] = kind
            if kind != "property":
                calls[f"{name}.{member}"] = arguments(getattr(thing, member))
    return names, calls


def commands(command=None, name="fetchml"):
    """The arguments and flags of each command."""
    command, own = command or typer.main.get_command(app), {}
    for each in command.params:
        if getattr(each, "hidden", False):
            continue
        many = "-many" * (each.multiple or each.nargs == -1)
        if each.param_type_name == "argument":
            own[each.name] = f"positional{many} {_need(each.required)}"
        else:
            kind = f"{'flag' if each.is_flag else 'value'}{many} {_need(each.required)}"
            own |= dict.fromkeys([*each.opts, *each.secondary_opts], kind)
    found = {name: own}
    for word, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{name} {word}")
    return found


def _keys(annotation, at=""):
    """The dotted keys of a model, and the words that a key takes where they are a fixed few."""
    if get_origin(annotation) is Literal:
        yield from (f"{at}={word}" for word in get_args(annotation))
    elif get_origin(annotation):
        for inner in get_args(annotation):
            yield from _keys(inner, at)
    elif inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield (key := f"{at}.{name}".lstrip("."))
            yield from _keys(field.annotation, key)


def _schema_fields(schema, named, at):
    """Yields the path of each field in a JSON schema, and whether it is required."""
    if "$ref" in schema:
        schema = named[schema["$ref"].rpartition("/")[2]]
    for choice in schema.get("anyOf", ()):
        yield from _schema_fields(choice, named, at)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            yield from _schema_fields(schema[key], named, f"{at}[]")
    for name, inner in schema.get("properties", {}).items():
        yield f"{at}.{name}", name in schema.get("required", ())
        # A job's keys are listed once, and not again for each route that takes them.
        if name != "spec":
            yield from _schema_fields(inner, named, f"{at}.{name}")


def http_api():
    """By route, the fields that it takes and those that it answers, as `openapi.json` has them."""
    document, takes, answers = make_app(None).openapi(), {}, {}

    def fields_of(message):
        schema = message.get("content", {}).get("application/json", {}).get("schema", {})
        return dict(_schema_fields(schema, document["components"]["schemas"], "$"))

    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            taken = {each["name"]: each["required"] for each in operation.get("parameters", ())}
            taken |= fields_of(operation.get("requestBody", {}))
            takes[route] = {name: _need(required) for name, required in taken.items()}
            answers[route] = sorted(fields_of(operation["responses"]["200"]))
    return takes, answers


def declared():
    """The parts of the surface that need no cluster."""
    names, calls = python_api()
    takes, answers = http_api()
    return {
        "python names": names,
        "python arguments": calls,
        "commands": commands(),
        "http requests": takes,
        "http answers": answers,
        "job file keys": sorted(set(_keys(fetchml_ray.JobSpec))),
        "settings keys": sorted(set(_keys(Settings))),
        "manifest attributes": sorted(set(_keys(fetchml_ray.Manifest))),
    }


def fields(value, at="$"):
    """The JSON type at each path. The items of a list share one path."""
    found = {at: _TYPES.get(type(value), "number")}
    if isinstance(value, dict) and at.rpartition(".")[2] not in _KEYED_BY_MACHINE:
        for key, inner in value.items():
            found |= fields(inner, f"{at}.{key}")
    elif isinstance(value, list):
        for item in value:
            if isinstance(item, dict | list) or at == "$":
                found |= fields(item, f"{at}[]")
    return found


class Wire:
    """Sends requests as the release's client does, with no Content-Type, and notes the answers."""

    def __init__(self, lab):
        self.address = ask(lab, "status", "--json")["address"]
        self.token = (lab.home.path / "token").read_text().strip()
        self.seen = {}

    def send(self, route, body=None, id="", token=None, case="", **query):
        method, path = route.split()
        response = httpx.request(
            method,
            self.address + path.format(id=id),
            params=query,
            content=json.dumps(body) if isinstance(body, dict) else body,
            headers={"Authorization": f"Bearer {token or self.token}"},
            trust_env=False,
            timeout=120,
        )
        is_json = response.headers.get("Content-Type", "").startswith("application/json")
        answer = response.json() if is_json else response.text
        self.seen[f"{route} {case}".strip()] = {
            "status": response.status_code,
            "no such route": "are client and driver the same version?" in response.text,
            "fields": fields(answer) if is_json else {},
        }
        return answer

    def lines(self, route, body):
        """For a route that answers with a stream of JSON lines."""
        answer = self.send(route, body)
        if isinstance(answer, str):
            self.seen[route]["fields"] = fields(list(map(json.loads, answer.splitlines())))


def _routes(lab, job, sweep, running):
    wire, tree = Wire(lab), job["code"]["tree"]
    send, id, owner = wire.send, job["id"], {"user": USER, "force": False}

    def submission(purpose, **spec):
        return {
            "key": f"{id}-{purpose}",
            "user": USER,
            "entries": [{"spec": spec, "tree": tree, "notices": [], "git": None}],
            "jobs": [[0, {}]],
            "secrets": {},
            "gpu_slots_per_gpu": None,
        }

    for path in ("/metrics", "/v1/status", "/v1/limits", "/v1/usage", "/v1/sweeps"):
        send(f"GET {path}")
    for path in ("", "/files", "/verify"):
        send(f"GET /v1/jobs/{{id}}{path}", id=id)
    send("GET /v1/jobs", state="succeeded,failed", user=USER, before=running, limit=1)
    send("GET /v1/jobs/{id}/watch", id=id, timeout=0, log_bytes=0, build_bytes=0, mark="")
    send("GET /v1/jobs/{id}/log", id=id, stream="job", offset=0, end=4)
    send("GET /v1/jobs/{id}/file", id=id, path="results/variables")
    send("GET /v1/jobs/{id}/diff", id=id, other=running)
    send("GET /v1/jobs/{id}/metrics", id=id, name="loss", points=10)
    send("GET /v1/sweeps/{id}", id=sweep)
    send("POST /v1/sweeps/{id}/reopen", {"trials": 1, "secrets": {}}, id=sweep)
    send("POST /v1/content/missing", {"digests": [tree]})
    send("POST /v1/content", b"")
    send("POST /v1/plans", submission("plan", shell="true", runtime="process"))
    wire.lines("POST /v1/builds", submission("build", shell="true"))
    send("POST /v1/drain", {"node": None, "undo": True})
    send("POST /v1/gc", {"max_cache_size": None})
    send("POST /v1/close", {"force": False}, case="while a job runs")

    # These wait for the running job, and are ended before they start.
    grid = {"space": {"lr": {"values": [1]}}}
    search = send("POST /v1/sweeps", submission("sweep", shell="true", after=[running], sweep=grid))
    queued = send("POST /v1/jobs", submission("job", shell="true", after=[running]))
    assert wire.seen["POST /v1/jobs"]["status"] == 200, queued
    send("POST /v1/cancel", {"ids": [*queued, search], **owner})
    ended = send("POST /v1/wait", {"ids": queued, "timeout": 30})
    wire.seen["POST /v1/wait"]["fields"] = fields({"ID": ended.get(queued[0], False)})
    send("POST /v1/remove", {"ids": queued, **owner})
    jupyter = submission("workspace", jupyter=True, after=[running])
    send("POST /v1/workspaces", {"name": "study", "submission": jupyter})
    send("GET /v1/workspaces", user=USER)
    workspaces = ask(lab, "jupyter", "ls", "--json")
    send("POST /v1/workspaces/change", {"user": USER, "name": "study", "action": "purge"})

    # With a server named in the settings, the driver does not start its own.
    with serving(lab.folder / "empty") as host:
        lab.configure(tracking_uri=f"http://{host}")
        send("POST /v1/mlflow", {})
        lab.configure()

    send("GET /v1/nothing", case="(an unknown route)")
    send("DELETE /v1/status", case="(a wrong method)")
    send("GET /v1/status", token="wrong", case="with a wrong token")
    send("GET /v1/jobs/{id}", id="f" * 12, case="with an unknown id")
    send("GET /v1/jobs", limit="many", case="with a bad query")
    send("POST /v1/jobs", b"{", case="with broken JSON")
    send("POST /v1/jobs", submission("bad", comand="true"), case="with an unknown key")
    return wire.seen, workspaces


def _exit_codes(lab, job):
    """Each through the real program. They run side by side, as each mostly waits."""
    shell = ["run", "--runtime", "process", "--cpus", 0.1, "--grace", 1]
    started = {
        "run: the job's own": lab.start(*shell, "--", "sh", "-c", "exit 7"),
        "run: timed out": lab.start(*shell, "--timeout", 1, "--", "sh", "-c", GATE),
        "run: refused": lab.start("run", "--queue", "unknown", "--", "true"),
        "show: refused": lab.start("show", "f" * 12),
        "ls: an unknown flag": lab.start("ls", "--unknown"),
        "status: no driver": lab.start(
            "status", variables={"FETCH_ML_HOME": str(lab.folder / "no-home")}
        ),
        "run: cancelled": (cancelled := lab.start(*shell, "--", "sh", "-c", GATE)),
    }
    assert cancelled.stdout.readline() == "waiting\n"
    cancelled.terminate()
    failed = lab.submit("false", runtime="process")
    started["wait: not all succeeded"] = lab.start("wait", job["id"], failed.id)
    started["wait: all succeeded"] = lab.start("wait", job["id"])
    write(lab.home.path / "runs" / job["id"], {"results/added": ""})
    started["verify: a file differs"] = lab.start("verify", job["id"])
    for process in started.values():
        process.communicate(timeout=120)
    return {case: process.returncode for case, process in started.items()}


def observed(lab, folder):
    """The parts of the surface that only a running cluster shows. It needs a GPU, if only logical."""
    project = write(folder, _TRAIN)
    job = json.loads(lab.cli("run", project, "--json", variables={"FETCH_ML_USER": USER}).stdout)
    search = ["sweep", project, "--grid", "lr=1", "--metric", "loss", "--mode", "min", "--json"]
    sweep = ask(lab, *search)
    lab.client.get_sweep(sweep["id"]).wait(120)
    running = lab.hold(runtime="process")
    until(lambda: ask(lab, "top", "--json"))
    submitted = ask(lab, "submit", project, "--after", running.id, "--json")
    ask(lab, "cancel", submitted["id"])
    printed = {
        "run": job,
        "run --dry-run": json.loads(lab.cli("run", project, "--dry-run", "--json").stdout),
        "submit": submitted,
        "submit --dry-run": ask(lab, "submit", project, "--dry-run", "--json"),
        # Whether it has a trial yet is a matter of timing. `show` has their fields.
        "sweep": {**sweep, "trials": sweep["trials"][:0]},
        "sweep --dry-run": ask(lab, *search, "--dry-run"),
        "show": ask(lab, "show", job["id"], "--json"),
        "show SWEEP": ask(lab, "show", sweep["id"], "--json"),
        "ls": ask(lab, "ls", "--sweep", sweep["id"], "--json"),
        "ls --sweeps": ask(lab, "ls", "--sweeps", "--json"),
        "build": ask(lab, "build", project, "--json"),
        "diff": ask(lab, "diff", job["id"], running.id, "--json"),
        "verify": ask(lab, "verify", job["id"], "--json"),
        "gc": ask(lab, "gc", "--json"),
        "top": ask(lab, "top", "--json"),
        "status": ask(lab, "status", "--json"),
        "events": ask(lab, "events", job["id"], "--json"),
        "usage": ask(lab, "usage", "--json"),
        "audit": ask(lab, "audit", "--json"),
        "user me": ask(lab, "user", "me", "--json"),
    }
    routes, printed["jupyter ls"] = _routes(lab, job, sweep["id"], running.id)
    lab.succeeded(lab.release(running))
    variables = lab.client.get_job(job["id"]).read("results/variables").decode().splitlines()
    names = {line.partition("=")[0] for line in variables if line.startswith(_OUR_VARIABLES)}
    exported = Wire(lab).send("GET /metrics")
    return {
        # The mark is undocumented: by it the `process` runtime finds a job's processes.
        "job variables": sorted(names - {"FETCH_ML_ATTEMPT_MARK"}),
        "prometheus metrics": sorted(re.findall(r"^# TYPE (\S+)", exported, re.MULTILINE)),
        "exit codes": _exit_codes(lab, job),
        "json fields": {command: fields(value) for command, value in printed.items()},
        "routes": routes,
    }
