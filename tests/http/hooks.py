"""Steers schemathesis's requests to data that exists, and keeps each of them short."""

import json
import os
import random
import uuid

import requests
import schemathesis

API = os.environ["API"]
ADMIN = os.environ["ADMIN"]
JSON_LINES = "application/jsonl"
MAX_QUEUES = 16
TOPICS = {
    "prices": {"queues": 2, "set": {"history.versions": 3}},
    "manual": {"queues": 2, "set": {"routing": "manual", "cleanup.policy": "delete"}},
    "single": {},
}
KEYS = ["AAPL", "a/b", "0"]
MOMENTS = ["0s", "1h", "0", "9999-12-30", str(2**63 - 1), str(-(2**63))]
PLACES = ["earliest", "latest", "1", "1h", str(2**64 - 1)]
# What a parameter or a field of this name can be, if a request is to get past the first checks.
MEANINGFUL = {
    "topic": list(TOPICS),
    "key": KEYS,
    "queue": [0, 1],
    "with": [0, 1],
    "group": ["billing"],
    "user": ["ann"],
    "password": ["secret"],
    "ttl": ["0", "1h", str(2**63 - 1)],
    "at": MOMENTS,
    "since": MOMENTS,
    "from": PLACES,
    "to": PLACES,
}
# These mostly exclude each other, or are hard to guess.
RARE = ["key_base64", "value_base64", "expires", "if_match", "if_offset", "checkpoint", "name"]
SETTING_VALUES = ["0", "1", "true", "none", "1h", "1KiB", str(2**63 - 1), str(2**64 - 1)]

session = requests.Session()
session.auth = (ADMIN, ADMIN)
changed = set(TOPICS)
members = []


def restore(topic):
    url = f"{API}/topics/{topic}"
    session.delete(url)
    session.put(url, json=TOPICS[topic]).raise_for_status()
    messages = [{"key": key, "value": value} for value in ["1", None, "2"] for key in KEYS]
    messages.append({"key_base64": "/w==", "value_base64": "/w==", "headers": [["h", None]]})
    queue = {"queue": 0} if topic == "manual" else {}
    session.post(f"{url}/messages", params=queue, json=messages).raise_for_status()


def join():
    """The id of a new member of a group of its own, whose batch 1 waits for its commit."""
    form = {"group": uuid.uuid4().hex, "follow": "true"}
    response = requests.post(
        f"{API}/topics/single/consume", data=form, auth=session.auth, stream=True
    )
    # A member leaves when its lines are dropped.
    members[:] = [response.iter_lines(chunk_size=None)]
    return json.loads(next(members[0]))["commit"]["consumer"]


def objects(value):
    """The objects in a body, but none inside a message."""
    if isinstance(value, list):
        return [it for it in value if isinstance(it, dict)]
    if isinstance(value, dict):
        return [value, *objects(value.get("writes")), *objects(value.get("checks"))]
    return []


def steer(case, operation, dice):
    path = case.path_parameters
    for fields in [path, case.query, *objects(case.body)]:
        fields.update({it: dice.choice(MEANINGFUL[it]) for it in MEANINGFUL if it in fields})
        for name in RARE:
            if dice.random() < 0.8:
                fields.pop(name, None)
        if isinstance(fields.get("set"), dict) and fields["set"]:
            owner = "config" if operation == "alter_config" else "topics/single"
            names = list(session.get(f"{API}/{owner}").json()["settings"])
            fields["set"] = {dice.choice(names): dice.choice(SETTING_VALUES)}
    if operation == "create_topic":
        path["topic"] = f"new-{dice.randrange(1000)}"
    elif operation == "add_queue":
        path["queue"] = dice.randrange(5)
    elif "consumer" in path:
        path["consumer"] = join()
        if "batch" in case.query:
            case.query["batch"] = dice.choice([1, 1, 2])
    elif "user" in path:
        method = "DELETE" if operation == "add_user" else "PUT"
        session.request(method, f"{API}/users/ann", json={"password": "secret"})
    elif "group" in path:
        session.request("DELETE" if operation == "create_group" else "PUT", f"{API}/groups/billing")


@schemathesis.hook
def before_call(context, case, kwargs):
    while changed:
        restore(changed.pop())
    operation = case.operation.definition.raw["operationId"]
    # The request decides, so that the seed does.
    dice = random.Random(ascii([case.path_parameters, case.query, case.body]))
    if dice.random() < 0.75:
        steer(case, operation, dice)
    # It learns names from the list of users, and must not lock itself out.
    if case.path_parameters.get("user") == ADMIN:
        case.path_parameters["user"] = "ann"

    parameters = case.body if isinstance(case.body, dict) else case.query
    if operation.startswith(("watch", "consume")):
        parameters["follow"] = "false"
        # A member waits for its commit for as long as it is connected.
        parameters.pop("group", None)
    queues = parameters.get("queues")
    if isinstance(queues, int) and MAX_QUEUES < queues <= 1 << 16:
        parameters["queues"] = MAX_QUEUES


@schemathesis.hook
def after_call(context, case, response):
    if response.status_code >= 300:
        return
    operation, topic = (
        case.operation.definition.raw["operationId"],
        case.path_parameters.get("topic"),
    )
    with open("succeeded", "a") as succeeded:
        print(operation, file=succeeded)
    if case.method.upper() != "GET" and "topics" in case.operation.tags and str(topic) in TOPICS:
        changed.add(topic)
    if operation == "alter_config":
        session.patch(f"{API}/config", json={"unset": response.json()["set"]}).raise_for_status()


@schemathesis.hook
def before_load_schema(context, description):
    """The schema of JSON lines is that of one line, and all lines are checked as an array."""
    for operation in (it for path in description["paths"].values() for it in path.values()):
        if lines := operation["responses"].get("200", {}).get("content", {}).get(JSON_LINES):
            lines["schema"] = {"type": "array", "items": lines["schema"]}


@schemathesis.deserializer(JSON_LINES)
def read_lines(context, response):
    return [json.loads(line) for line in response.content.split(b"\n") if line]
