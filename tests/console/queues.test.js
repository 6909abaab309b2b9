// Queues with their segments, and groups with their lag.

import assert from "node:assert/strict";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { eventually, open, server, times } from "./harness.js";
import { Server } from "./server.js";

const rows = (length, start = 0) =>
  times(length, (n) => ({ key: `k${start + n}`, value: "v".repeat(100) }));
const stats = async (topic) =>
  JSON.parse(await server.call("GET", `topics/${topic}/stats?segments=true`));
const width = async (locator) => (await locator.boundingBox()).width;

test("a queue's picture shows which segments are dead, beside the server's reason", async (t) => {
  await server.topic("updated", { set: { "segment.bytes": "1KiB" } });
  for (const start of [0, 0, 20]) await server.append("updated", rows(20, start));
  const tab = await open(t, "topics/updated/queues");
  const [queue] = (await stats("updated")).queues;
  assert.match(queue.why, /^not compacted yet/);
  assert.ok((await tab.text(".why")).endsWith(queue.why));
  const deadShare = async (part) =>
    Math.round((await width(part.locator(".dead"))) / (await width(part)));
  const parts = await tab.page.locator(".segments .live").all();
  assert.deepEqual(await Promise.all(parts.slice(0, 3).map(deadShare)), [1, 0, 0]);
  await tab.follow("0");
  assert.deepEqual((await tab.column("From offset")).slice(0, 3), ["0", "20", "40"]);
  await tab.follow("20");
  assert.equal((await tab.column("Offset"))[0], "20");
});

test("a split queue is sealed, and leads to its children", async (t) => {
  await server.topic("split", { messages: [...rows(3), { key: "k0", value: null }] });
  await server.call("POST", "topics/split/queues/0/split");
  const tab = await open(t, "topics/split/queues?filter=sealed");
  assert.deepEqual(await tab.column("Queue"), ["0"]);
  await tab.follow("0");
  const facts = await tab.facts();
  assert.deepEqual(
    [facts["Stored messages"], facts["Of which tombstones"], facts.Children],
    ["4", "1", "1, 2"],
  );
});

test("thousands of segments are joined in the picture, and paged below it", async (t) => {
  await server.topic("deep", { set: { "segment.bytes": "1KiB", durability: "buffered" } });
  for (let n = 0; n < 2000; n++)
    await server.append("deep", [{ key: `k${n}`, value: "v".repeat(1000) }]);
  const tab = await open(t, "topics/deep/queue?queue=0");
  const { segments } = await stats("deep");
  assert.ok(segments >= 2000);
  const picture = tab.card("Queue 0").getByRole("img");
  assert.match(await picture.getAttribute("aria-label"), /^2,00\d segments, 0% dead$/);
  assert.ok((await picture.locator(".live").count()) <= 100);
  await tab.follow("Next");
  assert.deepEqual(
    await tab.column("From offset"),
    times(50, (n) => `${50 + n}`),
  );
});

test("5,000 queues are paged, sorted, filtered, tailed and read by a group", async (t) => {
  await server.topic("wide", { queues: 5000, set: { routing: "manual" } });
  await server.group("wide", { topic: "wide", to: "earliest" });
  await server.append("wide", rows(7), 4321);
  const tab = await open(t, "topics/wide/queues");
  assert.match(await tab.text(".caption"), /^1–50 of 5,000 queues/);
  await tab.follow("Last");
  assert.deepEqual(
    await tab.column("Queue"),
    times(50, (n) => `${4950 + n}`),
  );
  await tab.step(() => tab.page.locator("th").getByText("Messages").click());
  assert.equal((await tab.column("Queue"))[0], "4321");
  await tab.field("Filter").fill("499");
  assert.deepEqual(await tab.column("Queue"), ["499"]);

  await tab.follow("Tail");
  await eventually(() => tab.text("[role=status]"), "live");
  await server.append("wide", rows(1), 4999);
  await eventually(() => tab.column("Queue"), ["4999"]);

  await tab.goto("groups/group?name=wide");
  await tab.follow("Lag");
  assert.deepEqual((await tab.column("Queue")).slice(0, 3), ["4321", "4999", "0"]);
  assert.equal((await tab.facts()).Lag, "8");
});

test("a group's lag counts messages and not gaps, and its members are listed", async (t) => {
  await server.topic("read", { messages: [...rows(10), ...rows(10), ...rows(10)] });
  await server.group("readers", { topic: "read", to: 4 });
  await server.compact("read");
  const tab = await open(t, "groups?filter=readers");
  assert.deepEqual([await tab.column("Lag"), await tab.column("State")], [["10"], ["idle"]]);
  await tab.follow("readers");
  const figures = await Promise.all(["Committed", "End", "Lag"].map((title) => tab.column(title)));
  assert.deepEqual(figures, [["4"], ["30"], ["10"]]);

  const member = await fetch(`${server.url}v1/topics/read/consume?group=readers&follow=true`, {
    method: "POST",
  });
  t.after(() => member.body.cancel());
  await tab.submit("Refresh");
  assert.deepEqual(await tab.column("Queues", tab.card("Members")), ["read: 0"]);
  assert.deepEqual(
    await tab.column("Member", tab.card("Offsets")),
    await tab.column("Member", tab.card("Members")),
  );
  assert.equal((await tab.facts()).State, "in use");
});

test("a group that a trim has passed is shown as lost", async (t) => {
  await server.topic("trimmed", { messages: rows(10) });
  await server.group("late", { topic: "trimmed", to: 2 });
  await server.call("POST", "topics/trimmed/queues/0/trim", { before: 6 });
  const tab = await open(t, "groups?filter=late");
  assert.deepEqual(await tab.column("State"), ["lost"]);
  await tab.follow("late");
  assert.match(await tab.text(".notice"), /may have missed a delete/);
  assert.deepEqual(await tab.column("Behind"), ["position lost"]);
});

test("damage is shown where it is read, and a topic that will not open is failing", async (t) => {
  const own = await new Server().start();
  t.after(() => own.remove());
  await own.topic("broken");
  // With a lag the statistics must read the oldest batch for its age, and so meet the damage.
  await own.topic("damaged", { set: { "segment.bytes": "1KiB", "min.compaction.lag.ms": "1h" } });
  for (const start of [0, 20, 40]) await own.append("damaged", rows(20, start));
  await own.stop();
  const files = readdirSync(own.dir, { recursive: true }).map((name) => join(own.dir, name));
  const [oldest] = files.filter((name) => /damaged.*\.seg$/.test(name)).sort();
  writeFileSync(oldest, readFileSync(oldest).fill(0xaa, 500, 600));
  for (const manifest of files.filter((name) => /broken[^/]*\/topic[^/]*$/.test(name))) {
    writeFileSync(manifest, readFileSync(manifest).fill(0xaa));
  }
  await own.start();

  const tab = await open(t, "topics/damaged/messages?queue=0&offset=0", { url: own.url });
  assert.match(await tab.text("[role=alert]"), /offsets 0\.\.20 are damaged/);
  await tab.goto("topics/damaged/queues?filter=failing");
  assert.match(await tab.text(".why"), /offsets 0\.\.20 are damaged/);
  await tab.goto("topics?filter=broken");
  await tab.follow("failing");
  const { detail } = await (await fetch(`${own.url}v1/topics/broken`)).json();
  assert.equal(await tab.text("[role=alert]"), detail);
});
