// What is stored stays text, and the pages of other sites get nothing.

import assert from "node:assert/strict";
import { test } from "node:test";
import { browser, eventually, open, server } from "./harness.js";
import { blankSite } from "./sites.js";

const MARKUP = '"><img src=x onerror=alert(1)><script>alert(2)</script>';
const HOSTILE = { key: MARKUP, value: MARKUP, tag: MARKUP, headers: [[MARKUP, MARKUP]] };
const SCRIPT = "globalThis.leaked = true";

await server.topic("hostile", { messages: [HOSTILE] });
await server.topic("private", {
  messages: [
    { key: "page.html", value: `<!doctype html><script>${SCRIPT}; alert(1)</script>` },
    { key: "script.js", value: SCRIPT },
  ],
});

test("markup in keys, values, tags, headers, groups and errors stays text", async (t) => {
  await server.group(MARKUP, { topic: "hostile", to: "earliest" });
  const tab = await open(t, "topics/hostile/tail");
  const assertIsText = async (count) => {
    await eventually(async () => (await tab.text()).split(MARKUP).length - 1, count);
    assert.equal(await tab.page.locator("main :is(img, script)").count(), 0);
  };
  await eventually(() => tab.text("[role=status]"), "live");
  await server.append("hostile", [HOSTILE]);
  await assertIsText(2);
  await tab.follow("Messages");
  await assertIsText(4);
  await tab.follow("Table");
  await assertIsText(2);
  await tab.follow(MARKUP);
  // The key, the value, the tag, the header's name and value, and two rows of history.
  await assertIsText(7);
  assert.equal(await tab.field("Key").inputValue(), MARKUP);
  await tab.page.locator("summary").last().click();
  await assertIsText(8);
  await tab.follow("Groups");
  await assertIsText(1);
  await tab.follow(MARKUP);
  await assertIsText(1);
  await tab.goto(`groups/group?name=${encodeURIComponent("<img src=x>")}`);
  assert.match(await tab.text("[role=alert]"), /<img src=x>/);
});

test("a group of any name can be opened", async (t) => {
  const tab = await open(t, "topics");
  for (const name of ["..", "a/b?c#d&e=%41+"]) {
    await server.group(name);
    await tab.follow("Groups");
    await tab.follow(name);
    assert.equal(await tab.text("h1"), name);
  }
});

test("characters that are invisible or reorder text are spelled out", async (t) => {
  const key = "\u{feff}a\u{202e}b\u{200b}\u{1b}\n ";
  await server.topic("hidden", { messages: [{ key, value: "one\ntwo\u{2066}\r" }] });
  const tab = await open(t, "topics/hidden");
  const spelled = String.raw`\u{feff}a\u{202e}b\u{200b}\u{1b}\n␣`;
  assert.deepEqual(await tab.column("Key"), [spelled]);
  await tab.follow(spelled);
  assert.equal(await tab.card("Value").locator("pre").textContent(), "one\ntwo\\u{2066}\\r");
  await tab.submit("Exact key");
  assert.equal((await tab.column("Value")).length, 1);
});

test("the page's policy refuses markup from a string, and any other origin", async (t) => {
  const other = `http://127.0.0.1:${await blankSite(t)}/`;
  const page = await browser.newPage();
  t.after(() => page.close());
  await page.goto(server.url);
  const write = () => document.body.insertAdjacentHTML("beforeend", "<b>");
  await assert.rejects(page.evaluate(write), /TrustedHTML/);
  const send = (url) => fetch(url, { mode: "no-cors" });
  await assert.rejects(page.evaluate(send, other), /Failed to fetch/);
});

test("a value that holds HTML is downloaded when it is opened, and runs nothing", async (t) => {
  const page = await browser.newPage();
  t.after(() => page.close());
  const download = page.waitForEvent("download");
  await assert.rejects(
    page.goto(`${server.url}v1/topics/private/keys/page.html`),
    /Download is starting/,
  );
  await download;
  assert.equal(await page.evaluate(() => globalThis.leaked), undefined);
  await page.goto(`${server.url}v1/topics/private/lookup?key=page.html`);
  assert.deepEqual(await page.evaluate(() => [document.contentType, globalThis.leaked]), [
    "application/json",
    undefined,
  ]);
});

// Another port is another origin of the same site, and another name is another site.
for (const host of ["127.0.0.1", "localhost"]) {
  const topic = `${server.url}v1/topics/private`;

  const openOther = async (t) => {
    const page = await browser.newPage();
    t.after(() => page.close());
    await page.goto(`http://${host}:${await blankSite(t)}/`);
    return page;
  };

  test(`a page of another origin on ${host} cannot write`, async (t) => {
    const page = await openOther(t);
    const before = await server.call("GET", "topics/private/messages");
    const send = (url) =>
      fetch(url, { method: "POST", mode: "no-cors", body: '{"key":"k","value":"v"}' }).catch(
        () => {},
      );
    await page.evaluate(send, `${topic}/messages`);
    const put = (url) => fetch(url, { method: "PUT", body: "v" });
    await assert.rejects(page.evaluate(put, `${topic}/keys/k`), /Failed to fetch/);
    // As plain text this form's one field is a valid batch.
    const post = (action) => {
      const form = Object.assign(document.createElement("form"), {
        action,
        method: "post",
        enctype: "text/plain",
      });
      form.append(
        Object.assign(document.createElement("input"), {
          name: '{"key":"k","value":"',
          value: '"}',
        }),
      );
      document.body.appendChild(form).submit();
    };
    const [response] = await Promise.all([
      page.waitForResponse(`${topic}/messages`),
      page.evaluate(post, `${topic}/messages`),
    ]);
    assert.equal(response.status(), 403);
    assert.equal(await server.call("GET", "topics/private/messages"), before);
  });

  test(`a page of another origin on ${host} cannot read, but may link to the console`, async (t) => {
    const page = await openOther(t);
    const read = (url) => fetch(url).then((response) => response.text());
    await assert.rejects(page.evaluate(read, `${topic}/keys`), /Failed to fetch/);
    const listen = (url) =>
      new Promise((resolve) => {
        const source = new EventSource(url);
        source.onopen = source.onerror = (event) => resolve(event.type);
      });
    assert.equal(await page.evaluate(listen, `${topic}/watch`), "error");
    const embed = ([tag, src]) =>
      new Promise((resolve) => {
        const done = (event) => resolve(event.type);
        document.body.append(
          Object.assign(document.createElement(tag), { src, onload: done, onerror: done }),
        );
      });
    assert.equal(await page.evaluate(embed, ["script", `${topic}/keys/script.js`]), "error");
    assert.equal(await page.evaluate(() => globalThis.leaked), undefined);
    for (const src of [server.url, `${topic}/lookup?key=script.js`]) {
      await page.evaluate(embed, ["iframe", src]);
      assert.match(
        await page
          .frames()
          .at(-1)
          .evaluate(() => location.href),
        /^chrome-error:/,
      );
    }

    await page.evaluate((url) => location.assign(url), server.url);
    await page.getByRole("link", { name: "private" }).waitFor();
  });
}
