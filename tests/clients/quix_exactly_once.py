"""A Quix Streams application that counts each key's events exactly once, until it is killed.

    quix_exactly_once.py ADDRESS STATE_DIRECTORY

Its fixed ids let it take over from its predecessor without waiting for any timeout.
"""

import sys
import time

from quixstreams import Application

address, state_directory = sys.argv[1:]
reconnect = {"reconnect.backoff.max.ms": 200, "metadata.recovery.strategy": "none"}
app = Application(
    broker_address=address,
    consumer_group="counter",
    state_dir=state_directory,
    auto_offset_reset="earliest",
    processing_guarantee="exactly-once",
    commit_interval=0.2,
    consumer_poll_timeout=0.05,
    consumer_extra_config=reconnect | {"group.instance.id": "only", "heartbeat.interval.ms": 200},
    producer_extra_config=reconnect | {"transactional.id": "only"},
)


def count(event, state):
    # This keeps a transaction open for most of the time, so that kills land inside one.
    time.sleep(0.002)
    state.set("count", state.get("count", 0) + 1)
    return {"user": event["user"], "count": state.get("count")}


app.dataframe(app.topic("clicks")).apply(count, stateful=True).to_topic(app.topic("counts"))
app.run()
