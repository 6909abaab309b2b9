"""Rates and waits through Kafka clients, under `sync` and `buffered`, and their targets."""

import itertools
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from confluent_kafka import Consumer, Producer, TopicPartition

from harness import PATIENCE, Server

MESSAGES = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
KEY_BYTES, VALUE_BYTES, ROUNDS = 16, 100, 5
KEYS, PARTITIONS, SENDS = 100, 64, 100
MODES = ["sync", "buffered"]

PRODUCER = ["acks=all", "enable.idempotence=true", "queue.buffering.max.messages=10000000"]
# By default librdkafka pauses for a second whenever it has 100,000 messages waiting.
CONSUMER = ["queued.min.messages=10000000", "queued.max.messages.kbytes=2000000", "check.crcs=true"]


def turns():
    """Each round's number with each mode, and another mode first in each round."""
    return [(n, mode) for n in range(ROUNDS) for mode in (MODES[::-1] if n % 2 else MODES)]


def message(number):
    return f"{number:0{KEY_BYTES}}", random.randbytes(VALUE_BYTES // 2).hex()


def kcat(server, settings, *arguments):
    """Returns the seconds that the command took, those of the server's CPU, and what it printed."""
    settings = [word for setting in settings for word in ("-X", setting)]
    command = ["kcat", "-q", "-b", server.address, "-p", "0", *settings, *arguments]
    used, began = server_seconds(server), time.perf_counter()
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return time.perf_counter() - began, server_seconds(server) - used, printed


def server_seconds(server):
    """The processor time that the server has used, where Linux's /proc tells it."""
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / 100


def report_rate(name, rounds):
    """Prints the rounds' rates, and returns their median."""
    rates = sorted(MESSAGES / seconds for seconds, _ in rounds)
    median = statistics.median(rates)
    print(
        f"{name:18}{median:>12,.0f} messages/s ({rates[0]:,.0f} to {rates[-1]:,.0f})"
        f"{median * (KEY_BYTES + VALUE_BYTES) / 1e6:>7,.0f} MB/s"
        f"{statistics.median(cpu for _, cpu in rounds) / MESSAGES * 1e9:>7,.0f}"
        " ns of server CPU each"
    )
    return median


def report_wait(name, rounds):
    """Prints the rounds' waits, and returns their median."""
    median = statistics.median(rounds)
    print(f"{name:18}{median * 1e3:>12.2f} ms ({min(rounds) * 1e3:.2f} to {max(rounds) * 1e3:.2f})")
    return median


def report_target(number, ratio, wanted, met):
    verdict = "met" if met else "MISSED"
    print(f"target {number}: sync over buffered is {ratio:.2f}, wanted {wanted}: {verdict}\n")


def send_and_wait(server, topic):
    """The median time from the first of KEYS messages to the last acknowledgement."""
    # This partitioner is the Java client's, which key routing expects.
    settings = {"bootstrap.servers": server.address, "log_level": 2}
    producer = Producer(settings | {"acks": "all", "partitioner": "murmur2_random"})
    # Otherwise the first messages can wait a second for the topic's metadata.
    producer.list_topics(topic, PATIENCE)
    numbers, waits, errors = itertools.count(), [], []
    for _ in range(SENDS):
        pairs = [message(next(numbers)) for _ in range(KEYS)]
        began = time.perf_counter()
        for key, value in pairs:
            producer.produce(topic, value, key, on_delivery=lambda error, _: errors.append(error))
        assert producer.flush(PATIENCE) == 0
        waits.append(time.perf_counter() - began)
    assert errors == [None] * (SENDS * KEYS), {str(error) for error in errors}

    consumer = Consumer(settings | {"group.id": "rates"})
    partitions = [TopicPartition(topic, number) for number in range(PARTITIONS)]
    ends = [consumer.get_watermark_offsets(partition, PATIENCE)[1] for partition in partitions]
    consumer.close()
    assert sum(ends) == SENDS * KEYS and all(ends), ends
    return statistics.median(waits)


def many_partitions(server):
    for n, mode in turns():
        settings = ["--queues", str(PARTITIONS), "--set", f"durability={mode}"]
        server.cli("topic", "create", f"{mode}-{n}", *settings)
    server.start()
    waits = defaultdict(list)
    for n, mode in turns():
        waits[mode].append(send_and_wait(server, f"{mode}-{n}"))
    server.stop()

    print(
        f"confluent-kafka sends {KEYS} keys over {PARTITIONS} partitions and waits;"
        f" median of {ROUNDS} rounds, each the median of {SENDS}"
    )
    synced, buffered = (report_wait(mode, waits[mode]) for mode in MODES)
    report_target(24, synced / buffered, "at most 1.5", synced / buffered <= 1.5)


def one_partition(server):
    lines = Path(server.folder.name, "messages")
    with lines.open("w") as file:
        file.writelines(":".join(message(n)) + "\n" for n in range(MESSAGES))
    for n, mode in turns():
        settings = ["--set", "routing=manual", "--set", f"durability={mode}"]
        server.cli("topic", "create", f"{mode}-{n}", *settings)
    server.start()

    produces, fetches = defaultdict(list), defaultdict(list)
    for n, mode in turns():
        topic = f"{mode}-{n}"
        # What a buffered round left unwritten must not slow the next.
        subprocess.run(["sync", "--file-system", lines], check=True)
        seconds, cpu, _ = kcat(server, PRODUCER, "-P", "-t", topic, "-K:", "-l", lines)
        produces[mode].append((seconds, cpu))
        consume = ["-C", "-t", topic, "-o", "0", "-c", str(MESSAGES), "-f", "."]
        seconds, cpu, dots = kcat(server, [*CONSUMER, "fetch.wait.max.ms=10"], *consume)
        assert len(dots) == MESSAGES
        fetches[mode].append((seconds, cpu))
    server.stop()

    print(f"kcat, {MESSAGES:,} messages of {KEY_BYTES} + {VALUE_BYTES} bytes; median of {ROUNDS}")
    synced, buffered = (report_rate(f"produce, {mode}", produces[mode]) for mode in MODES)
    report_rate("fetch, sync", fetches["sync"])
    report_target(25, synced / buffered, "at least 0.9", synced / buffered >= 0.9)


for measure in (many_partitions, one_partition):
    server = Server()
    try:
        measure(server)
    finally:
        server.close()
