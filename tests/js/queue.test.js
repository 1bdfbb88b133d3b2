import assert from "node:assert/strict";
import { test } from "node:test";
import { collect, modal, sdk, testOld, unique } from "./support.js";

test("a named queue keeps its items in order, by partition", async () => {
  const name = unique();
  const queue = await modal.queues.fromName(name, { createIfMissing: true });
  await queue.put({ first: 1 });
  await queue.putMany([2, "three"]);
  await queue.put("other", { partition: "a", partitionTtlMs: 60_000 });
  assert.deepEqual([await queue.len(), await queue.len({ total: true })], [3, 4]);
  assert.deepEqual(await collect(queue.iterate()), [{ first: 1 }, 2, "three"]);
  assert.deepEqual(await (await modal.queues.fromName(name)).get(), { first: 1 });
  assert.deepEqual(await queue.getMany(9), [2, "three"]);
  await queue.clear({ all: true });
  await assert.rejects(queue.get({ partition: "a", timeoutMs: 50 }), sdk.QueueEmptyError);
  await modal.queues.delete(name);
  await assert.rejects(modal.queues.fromName(name), sdk.NotFoundError);
});

test("an ephemeral queue makes a taker wait, and refuses a put when it is full", async () => {
  const queue = await modal.queues.ephemeral();
  const waiting = queue.get();
  await queue.put("late");
  assert.equal(await waiting, "late");
  await queue.putMany(Array(5000).fill(0));
  await assert.rejects(queue.put(1, { timeoutMs: 200 }), sdk.QueueFullError);
  queue.closeEphemeral();
});

testOld("the deprecated static calls of a queue work", async () => {
  const name = unique();
  assert.equal(await (await sdk.Queue.lookup(name, { createIfMissing: true })).len(), 0);
  await sdk.Queue.delete(name);
  (await sdk.Queue.ephemeral()).closeEphemeral();
});
