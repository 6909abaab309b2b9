// The console on a store that has users.

import assert from "node:assert/strict";
import { test } from "node:test";
import { browser, eventually, server } from "./harness.js";

for (const name of ["prices", "salaries"]) {
  await server.topic(name, { messages: [{ key: "k", value: `of ${name}` }] });
}
await server.group("team", { topic: "prices", to: "earliest" });
await server.call("POST", "groups/team/reset", { topic: "salaries", to: "earliest" });
const entry = (resource, name) => ({ user: "ann", resource, name, operation: "read" });
await server.call("POST", "acls", { acls: [entry("topic", "prices"), entry("group", "team")] });
await server.call("PUT", "users/ann", { password: "pässword" });

async function visit(t, address, password = "pässword") {
  const context = await browser.newContext({ httpCredentials: { username: "ann", password } });
  t.after(() => context.close());
  const page = await context.newPage();
  return { page, status: (await page.goto(`${server.url}#/${address}`)).status() };
}

const shows = (page, text) =>
  eventually(async () => (await page.locator("main").textContent()).includes(text), true);

test("a wrong password gets not even the page", async (t) => {
  assert.equal((await visit(t, "", "wrong")).status, 401);
});

test("a user sees every page of what it may read, and nothing of the rest", async (t) => {
  const pages = {
    "": "prices",
    "topics/prices": "of prices",
    "topics/prices/settings": "cleanup.policy",
    "topics/prices/messages": "of prices",
    "topics/prices/queues": "compact",
    "groups/group?name=team": "prices",
  };
  for (const [address, text] of Object.entries(pages)) {
    // In a tab of its own, so that no text of the page before can pass for this one's.
    const { page } = await visit(t, address);
    await shows(page, text);
    assert.doesNotMatch(await page.locator("main").textContent(), /salaries|permission/);
  }
  const { page } = await visit(t, "topics/salaries");
  await shows(page, 'that needs the permission describe on topic "salaries"');
});
