"""Kills and pauses the nodes of a cluster under real clients, and checks what they were told.

chaos.py FAULTS [SEED]
"""

import itertools
import logging
import random
import shutil
import sys
import tempfile
import time

from chaos_clients import CLIENTS, LOG, QUEUES, read_log
from cluster import Cluster
from harness import until

# What is done, and to how many nodes. Each is dealt once before any comes again.
FAULTS = [("kill", 1), ("pause", 1), ("kill", 3), ("pause", 3)]
MORE_FAULTS = [("kill", 1), ("kill", 1), ("pause", 1), ("pause", 1), ("kill", 2), ("pause", 2)]
# From less than an election takes to more than a node waits for a majority.
SECONDS = (0.1, 4)
SOCKETS = shutil.ignore_patterns("socket")
TABLE = ["--set", "segment.ms=1000", "--set", "min.cleanable.dirty.ratio=0.1"]


def schedule(chance):
    deck = list(FAULTS)
    while True:
        chance.shuffle(deck)
        yield from deck
        deck = FAULTS + MORE_FAULTS


def strike(cluster, chance, kind, count):
    victims, seconds = chance.sample(cluster.nodes, count), chance.uniform(*SECONDS)
    print(f"{kind} {[node.id for node in victims]} for {seconds:.1f} s", flush=True)
    for node in victims:
        getattr(node, kind)()
    time.sleep(seconds)
    for node in victims:
        cluster.start(node) if kind == "kill" else node.resume()


def await_progress(cluster, clients):
    for node in cluster.nodes:
        until(node.status, f"node {node.id} to serve")
    for client, before in [(client, client.progress()) for client in clients]:
        until(lambda it=client, before=before: it.progress() > before, type(client).__name__)


def check_replicas(cluster):
    """Each node's own copy of each topic must come to be the same."""
    paths = ["topics/accounts/keys?stale=true"] + [
        f"topics/{topic}/consume?queue={queue}&stale=true"
        for topic in ("orders", "payments")
        for queue in range(QUEUES)
    ]
    for path in paths:

        def is_same(path=path):
            first, *others = [node.request("GET", path) for node in cluster.nodes]
            return first.status == 200 and first.body and all(it == first for it in others)

        until(is_same, f"equal replicas in {path}")


def run(cluster, faults, chance):
    cluster.form()
    queues = ["--queues", str(QUEUES)]
    cluster.cli("topic", "create", "accounts", *queues, *TABLE)
    for topic in ("orders", "payments"):
        log = ["--set", "routing=manual", "--set", "cleanup.policy=delete"]
        cluster.cli("topic", "create", topic, *queues, *log)
    clients = [kind(cluster, random.Random(chance.random())) for kind in CLIENTS]
    await_progress(cluster, clients)
    for number, fault in enumerate(itertools.islice(schedule(chance), faults), 1):
        print(f"fault {number} of {faults}: ", end="")
        strike(cluster, chance, *fault)
        # Some faults meet a cluster that is still recovering.
        if chance.random() < 0.25:
            time.sleep(chance.random())
        else:
            await_progress(cluster, clients)
    cluster.await_health()
    await_progress(cluster, clients)
    for client in clients:
        client.stop()
    logs = {topic: read_log(cluster, topic) for topic in ("orders", "payments")}
    for client in clients:
        print(f"{type(client).__name__}: {client.check(logs)}")
    check_replicas(cluster)
    print("nothing was lost or repeated, and the replicas are equal")


def main():
    faults = int(sys.argv[1])
    seed = int(sys.argv[2]) if len(sys.argv) > 2 else random.randrange(1 << 32)
    print(f"seed {seed}")
    cluster = Cluster()
    log = logging.FileHandler(f"{cluster.folder.name}/clients.log")
    log.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    LOG.addHandler(log)
    try:
        run(cluster, faults, random.Random(seed))
    except BaseException:
        kept = tempfile.mkdtemp(prefix="lastword-chaos-")
        for node in cluster.nodes:
            node.kill()
        shutil.copytree(cluster.folder.name, kept, ignore=SOCKETS, dirs_exist_ok=True)
        print(f"seed {seed} has failed; the logs and the stores are in {kept}", file=sys.stderr)
        raise
    finally:
        cluster.close()


if __name__ == "__main__":
    main()
