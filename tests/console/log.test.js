// Messages by offset, and the live tail.

import assert from "node:assert/strict";
import { test } from "node:test";
import { eventually, open, server, times } from "./harness.js";
import { Server } from "./server.js";

const numbered = (start, length) => times(length, (n) => ({ key: `k${n}`, value: `${start + n}` }));

// Of each ten offsets only the last survives: 9, 19 and so on to 1199.
await server.topic("gaps", {
  messages: times(1200, (n) => ({ key: `k${Math.floor(n / 10)}`, value: `${n}` })),
});
await server.compact("gaps");
const survivors = (start, end) => times(end - start, (n) => `${(start + n) * 10 + 9}`);

async function openTail(t, address, options) {
  const tab = await open(t, address, options);
  await eventually(() => tab.text("[role=status]"), "live");
  return tab;
}

test("messages are paged both ways over gaps, and each gap is shown", async (t) => {
  const tab = await open(t, "topics/gaps/messages");
  const gaps = () => tab.page.locator(".gap").allTextContents();
  assert.deepEqual(await tab.column("Offset"), survivors(70, 120));
  assert.deepEqual(
    await gaps(),
    times(50, (n) => `gap of 9 offsets: ${70 + n}0–${70 + n}8`),
  );
  assert.equal(await tab.link("Newer").count(), 0);
  await tab.follow("Older");
  assert.deepEqual(await tab.column("Offset"), survivors(20, 70));
  await tab.follow("Older");
  assert.deepEqual(await tab.column("Offset"), survivors(0, 20));
  assert.equal((await gaps())[0], "gap of 9 offsets: 0–8");
  assert.equal(await tab.link("Older").count(), 0);
  await tab.follow("Newer");
  assert.deepEqual(await tab.column("Offset"), survivors(20, 70));
  assert.equal((await gaps())[0], "gap of 9 offsets: 200–208");
});

test("an offset in a gap leads to the next survivor, and one beyond the end says so", async (t) => {
  const tab = await open(t, "topics/gaps/message?queue=0&offset=1003");
  assert.match(await tab.text(), /No message is stored at offset 1003/);
  await tab.follow("See what follows it");
  assert.deepEqual(await tab.column("Offset"), survivors(100, 120));
  await tab.field("From offset").fill("5000");
  await tab.submit("Show");
  assert.match(await tab.text("[role=alert]"), /offset 5000 is beyond its end, which is 1200/);
});

test("a message with no key can be opened, and an empty queue says so", async (t) => {
  await server.topic("keyless", {
    queues: 2,
    set: { "cleanup.policy": "delete", routing: "manual" },
  });
  await server.append("keyless", [{ value: "alone" }], 1);
  const tab = await open(t, "topics/keyless/messages");
  assert.match(await tab.text(), /Queue 0 has no messages/);
  await tab.field("Queue").fill("1");
  await tab.submit("Show");
  assert.deepEqual(await tab.column("Key"), ["no key"]);
  await tab.follow("0");
  assert.equal(await tab.card("Value").locator("pre").textContent(), "alone");
});

test("offsets above 2^53 are not rounded", async (t) => {
  // It would take hundreds of restores to get there, so a prefix is put on each real offset.
  const PREFIX = "1844674407370954";
  const tab = await open(t, "topics");
  await tab.page.route("**/messages?*", async (route) => {
    const response = await route.fetch({ url: route.request().url().replace(`=${PREFIX}`, "=") });
    const raise = (_, offset) => `"offset":${PREFIX}${offset.padStart(4, "0")}`;
    await route.fulfill({
      response,
      body: (await response.text()).replace(/"offset":(\d+)/g, raise),
    });
  });
  const raised = (start, end) => survivors(start, end).map((it) => PREFIX + it.padStart(4, "0"));
  await tab.goto("topics/gaps/messages");
  assert.deepEqual(await tab.column("Offset"), raised(70, 120));
  assert.equal(await tab.text(".gap"), `gap of 9 offsets: ${PREFIX}0700–${PREFIX}0708`);
  await tab.follow("Older");
  assert.deepEqual(await tab.column("Offset"), raised(20, 70));
});

test("an error after some lines, or half a line, is not taken for a whole page", async (t) => {
  const line = '{"queue":0,"offset":0,"timestamp":0,"key":"k","value":"v"}\n';
  const tab = await open(t, "topics");
  const endings = {
    '{"error":{"detail":"a batch is damaged"}}\n': /^a batch is damaged$/,
    '{"queue":0,"off': /connection was cut/,
  };
  for (const [ending, expected] of Object.entries(endings)) {
    await tab.page.route("**/keys", (route) => route.fulfill({ body: line + ending }), {
      times: 1,
    });
    await tab.goto(`topics/gaps/table?prefix=${ending.length}`);
    assert.match(await tab.text("[role=alert]"), expected);
    assert.deepEqual(await tab.column("Key"), []);
  }
});

test("the tail shows only new messages, pauses, and stops when it is left", async (t) => {
  await server.topic("live", { messages: [{ key: "old", value: "old" }] });
  const tab = await openTail(t, "topics/live/tail");
  await server.append("live", numbered(0, 2));
  await eventually(() => tab.column("Value"), ["1", "0"]);
  await tab.button("Pause").click();
  await server.append("live", [{ key: "k0", value: null }]);
  await tab.page.getByText("3 messages received, 1 since the pause").waitFor();
  assert.deepEqual(await tab.column("Value"), ["1", "0"]);
  await tab.button("Resume").click();
  assert.deepEqual(await tab.column("Value"), ["tombstone", "1", "0"]);
  assert.equal(await server.streams(), 1);
  await tab.follow("Settings");
  await eventually(() => server.streams(), 0);
});

test("the tail keeps to one tag", async (t) => {
  await server.topic("tagged");
  const tab = await openTail(t, "topics/tagged/tail");
  await tab.field("Tag").fill("a&b");
  await tab.submit("Restart");
  await eventually(() => tab.text("[role=status]"), "live");
  await server.append("tagged", [
    { key: "k", value: "other", tag: "a" },
    { key: "k", value: "wanted", tag: "a&b" },
  ]);
  await eventually(() => tab.column("Value"), ["wanted"]);
});

test("under a flat-out writer the tail answers, counts all, and keeps 100 rows", async (t) => {
  await server.topic("flood", { set: { durability: "buffered" } });
  const tab = await openTail(t, "topics/flood/tail");
  let [written, hasAnswered] = [0, false];
  const write = async () => {
    for (; !hasAnswered || written < 100_000; written += 5000) {
      await server.append("flood", numbered(written, 5000));
    }
  };
  const use = async () => {
    await eventually(() => tab.page.locator("tbody tr").count(), 100);
    await tab.button("Pause").click();
    await tab.page.getByText("since the pause").waitFor();
    await tab.button("Resume").click();
  };
  await Promise.all([
    write(),
    use().finally(() => {
      hasAnswered = true;
    }),
  ]);
  await tab.page.getByText(`${written.toLocaleString("en-US")} messages received`).waitFor();
  assert.deepEqual(
    await tab.column("Value"),
    times(100, (n) => `${written - 1 - n}`),
  );
});

test("a tail whose server is killed keeps its rows, and says that it was cut", async (t) => {
  const own = await new Server().start();
  t.after(() => own.remove());
  await own.topic("live");
  const tab = await openTail(t, "topics/live/tail", { url: own.url });
  await own.append("live", numbered(0, 1));
  await eventually(() => tab.column("Value"), ["0"]);
  await own.stop("SIGKILL");
  assert.match(await tab.text("[role=alert]"), /connection was cut/);
  assert.equal(await tab.text("[role=status]"), "stopped");
  assert.deepEqual(await tab.column("Value"), ["0"]);
});

test("a tail whose topic is deleted gives the server's reason", async (t) => {
  await server.topic("doomed");
  const tab = await openTail(t, "topics/doomed/tail");
  await server.call("DELETE", "topics/doomed");
  assert.match(await tab.text("[role=alert]"), /doomed/);
});
