"""A Quix Streams application that counts each key's events, with its defaults wherever it can.

    quix_count.py ADDRESS STATE_DIRECTORY EVENTS

It stops after that many events, and prints each key's count as a JSON object.
"""

import json
import sys

from quixstreams import Application

address, state_directory, events = sys.argv[1:]
app = Application(
    broker_address=address,
    consumer_group="com.acme.counter",
    state_dir=state_directory,
    auto_offset_reset="earliest",
)


def count(event, state):
    state.set("count", state.get("count", 0) + 1)
    return {"user": event["user"], "count": state.get("count")}


app.dataframe(app.topic("clicks")).apply(count, stateful=True).to_topic(app.topic("counts"))
outputs = app.run(count=int(events))
print(json.dumps({output["user"]: output["count"] for output in outputs}))
