// Calls the apps that test_functions.py has deployed.

import assert from "node:assert/strict";
import { test } from "node:test";
import { eventually, modal } from "./support.js";

test("a function is called, spawned and given options", async () => {
  const add = await modal.functions.fromName("samples", "add");
  assert.equal(await add.remote([1], { right: 2 }), 3);
  const { functionCallId } = await add.spawn(["a", "b"]);
  assert.equal(await (await modal.functionCalls.fromId(functionCallId)).get(), "ab");
  assert.equal(await (await add.withOptions({ timeoutMs: 20_000 }).instance()).remote([4]), 4);
});

test("a class takes parameters and options", async () => {
  const counter = await modal.cls.fromName("classes", "Counter");
  const add = (await counter.instance({ name: "js", step: 5 })).method("add");
  assert.deepEqual((await add.remote()).slice(0, 2), ["js", 105]);
  const secrets = [await modal.secrets.fromObject({ COLOUR: "green" })];
  const variant = await counter.withOptions({ secrets }).withConcurrency({ maxInputs: 2 }).instance();
  assert.equal((await variant.method("colour").remote())[0], "green");
});

test("the autoscaler is read and changed", async () => {
  const where = await modal.functions.fromName("samples", "where");
  await where.updateAutoscaler({ minContainers: 1 });
  await eventually(async () => assert.equal((await where.getCurrentStats()).numTotalRunners, 1));
});

test("a web endpoint has a URL that fetch trusts", async () => {
  const url = await (await modal.functions.fromName("web", "wsgi")).getWebUrl();
  assert.equal(await (await fetch(`${url}/js`)).text(), "/js");
});
