// The page of a cluster.

import assert from "node:assert/strict";
import { randomInt } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:net";
import { test } from "node:test";
import { eventually, open, times } from "./harness.js";
import { Server } from "./server.js";

/** The ports are below those that the system hands out, so they stay free until their nodes start. */
async function freePeers(count) {
  const peers = [];
  for (let port = randomInt(10_000, 30_000); peers.length < count; port += 1) {
    const socket = createServer().listen(port, "127.0.0.1");
    if (await once(socket, "listening").catch(() => null)) {
      await once(socket.close(), "close");
      peers.push(`${peers.length + 1}=127.0.0.1:${port}`);
    }
  }
  return peers.join(",");
}

test("a single node says that it is one", async (t) => {
  const tab = await open(t, "topics");
  await tab.follow("Cluster");
  assert.match(await tab.text(), /This is a single node/);
});

test("it shows leaders, what is short of replicas, and the loss of the majority", async (t) => {
  const peers = await freePeers(3);
  const nodes = times(3, () => new Server());
  t.after(() => Promise.all(nodes.map((it) => it.remove())));
  await Promise.all(nodes.map((it, index) => it.start(`--node-id=${index + 1}`, "--peers", peers)));
  await nodes[0].topic("t", { queues: 3 });

  const tab = await open(t, "cluster", { url: nodes[0].url });
  const refreshed = (read) => () => tab.submit("Refresh").then(read);
  const column = (title) => refreshed(async () => (await tab.column(title)).toSorted());
  await eventually(column("Leader"), ["1", "2", "3"]);
  await eventually(column("Health"), ["ok", "ok", "ok"]);
  await eventually(column("Lag"), ["0", "0", "0"]);
  await tab.assertFitsWindow();

  await nodes[2].stop("SIGKILL");
  await eventually(
    column("Health"),
    times(3, () => "short of replicas"),
  );
  assert.equal((await tab.column("On nodes"))[0], "1 2 3 down");
  assert.equal((await tab.facts())["Short of replicas"], "3");

  await nodes[1].stop("SIGKILL");
  await eventually(
    refreshed(async () => /reaches no majority/.test(await tab.text())),
    true,
  );
});
