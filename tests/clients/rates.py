"""Produce and fetch rates through kcat, as whole commands, with the default durability."""

import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import Server

MESSAGES = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
KEY_BYTES, VALUE_BYTES, ROUNDS = 16, 100, 3

PRODUCER = ["acks=all", "enable.idempotence=true", "queue.buffering.max.messages=10000000"]
# By default librdkafka pauses for a second whenever it has 100,000 messages waiting.
CONSUMER = ["queued.min.messages=10000000", "queued.max.messages.kbytes=2000000", "check.crcs=true"]


def kcat(server, settings, *arguments):
    """Returns the seconds that the command took, and what it printed."""
    settings = [word for setting in settings for word in ("-X", setting)]
    command = ["kcat", "-q", "-b", server.address, "-p", "0", *settings, *arguments]
    began = time.perf_counter()
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return time.perf_counter() - began, printed


def server_seconds(server):
    """The processor time that the server has used, where Linux's /proc tells it."""
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / 100


def report(name, rounds):
    rates = sorted(MESSAGES / seconds for seconds, _ in rounds)
    median = statistics.median(rates)
    print(
        f"{name:8}{median:>12,.0f} messages/s ({rates[0]:,.0f} to {rates[-1]:,.0f})"
        f"{median * (KEY_BYTES + VALUE_BYTES) / 1e6:>7,.0f} MB/s"
        f"{statistics.median(cpu for _, cpu in rounds) / MESSAGES * 1e9:>7,.0f}"
        " ns of server CPU each"
    )


def measure(server):
    lines = Path(server.folder.name, "messages")
    with lines.open("w") as file:
        for n in range(MESSAGES):
            file.write(f"{n:0{KEY_BYTES}}:{random.randbytes(VALUE_BYTES // 2).hex()}\n")
    topics = [f"round-{n}" for n in range(ROUNDS)]
    for topic in topics:
        server.cli("topic", "create", topic, "--set", "routing=manual")
    server.start()

    produces, fetches = [], []
    for topic in topics:
        before = server_seconds(server)
        seconds, _ = kcat(server, PRODUCER, "-P", "-t", topic, "-K:", "-l", lines)
        between = server_seconds(server)
        produces.append((seconds, between - before))
        consume = ["-C", "-t", topic, "-o", "0", "-c", str(MESSAGES), "-f", "."]
        seconds, dots = kcat(server, [*CONSUMER, "fetch.wait.max.ms=10"], *consume)
        assert len(dots) == MESSAGES
        fetches.append((seconds, server_seconds(server) - between))
    server.stop()
    print(f"{MESSAGES:,} messages of {KEY_BYTES} + {VALUE_BYTES} bytes; median of {ROUNDS}")
    report("produce", produces)
    report("fetch", fetches)


server = Server()
try:
    measure(server)
finally:
    server.close()
