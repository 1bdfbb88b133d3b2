import assert from "node:assert/strict";
import { test } from "node:test";
import { app, busybox, collect, create, modal, sdk, sh, testNew, unique } from "./support.js";

const ids = async (sandboxes) => (await collect(sandboxes)).map((sb) => sb.sandboxId);

test("the main process has its own streams and exit code", async () => {
  const sb = await create({ command: ["sh", "-c", "cat; echo err >&2; exit 42"] });
  assert.equal(await sb.poll(), null);
  await sb.stdin.writeText("héllo");
  await sb.stdin.close();
  assert.equal(await sb.wait(), 42);
  assert.equal(await sb.poll(), 42);
  assert.equal(await sb.stdout.readText(), "héllo");
  assert.equal(await sb.stderr.readText(), "err\n");
});

test("create takes a workdir, variables and a memory limit", async () => {
  const script = "echo $PWD $A; dd if=/dev/zero of=/dev/null bs=200M count=1; sleep 600";
  const limits = { memoryMiB: 128, memoryLimitMiB: 128 };
  const sb = await create({ command: ["sh", "-c", script], workdir: "/w", env: { A: "a" }, ...limits });
  assert.equal(await sb.wait(), 137);
  assert.equal(await sb.stdout.readText(), "/w a\n");
  await assert.rejects(create({ timeoutMs: 1000 }), /between 10s and 86400s/);
});

test("a detached sandbox runs on until it is terminated through its id", async () => {
  const sb = await create();
  sb.detach();
  await assert.rejects(sb.exec(["true"]), sdk.ClientClosedError);
  const again = await modal.sandboxes.fromId(sb.sandboxId);
  assert.equal(await sh(again, "echo alive"), "alive\n");
  assert.equal(await again.terminate({ wait: true }), 137);
  await assert.rejects(async () => (await modal.sandboxes.fromId(`sb-${"0".repeat(22)}`)).poll(), /not found/i);
});

test("sandboxes are found by name and by tags", async () => {
  const [name, run] = [unique(), unique()];
  const sb = await create({ name, tags: { old: "1" } });
  await create();
  await assert.rejects(create({ name }), sdk.AlreadyExistsError);
  assert.equal((await modal.sandboxes.fromName(app.name, name)).sandboxId, sb.sandboxId);
  await assert.rejects(modal.sandboxes.fromName(app.name, "other"), sdk.NotFoundError);

  assert.deepEqual(await sb.getTags(), { old: "1" });
  await sb.setTags({ run });
  assert.deepEqual(await sb.getTags(), { run });
  assert.deepEqual(await ids(modal.sandboxes.list({ appId: app.appId, tags: { run } })), [sb.sandboxId]);
});

test("the experimental create gives a working sandbox", async () => {
  const sb = await modal.sandboxes.experimentalCreate(app, busybox());
  assert.equal(await sh(sb, "echo up"), "up\n");
  assert.equal(await sb.terminate({ wait: true }), 137);
});

testNew("a running sandbox is given a name, and the experimental look-ups find it", async () => {
  const name = unique();
  const sb = await create({ tags: { name } });
  await sb.experimentalSetName(name);
  assert.equal((await modal.sandboxes.experimentalFromName(app.name, name)).sandboxId, sb.sandboxId);
  const listed = modal.sandboxes.experimentalList({ appId: app.appId, tags: { name } });
  assert.deepEqual(await ids(listed), [sb.sandboxId]);
});

for (const [kind, readinessProbe, remedy] of [
  ["command", sdk.Probe.withExec(["test", "-e", "/tmp/up"]), "touch /tmp/up"],
  ["port", sdk.Probe.withTcp(80), "httpd"],
]) {
  test(`a sandbox is ready once the probe of a ${kind} passes`, async () => {
    const sb = await create({ readinessProbe });
    await assert.rejects(sb.waitUntilReady(500), /time/i);
    await sh(sb, remedy);
    await sb.waitUntilReady(60_000);
  });
}

testNew("logs hold the main process's output", async () => {
  const since = new Date(Date.now() - 60_000);
  const sb = await create({ command: ["echo", "logged"] });
  await sb.wait();
  for (const entries of [sb.logs.tail(), sb.logs.fetch({ since })]) {
    assert.deepEqual((await collect(entries)).map((entry) => entry.message), ["logged\n"]);
  }
});

testNew("stopping an app ends its sandboxes", async () => {
  const own = await modal.apps.fromName(unique(), { createIfMissing: true });
  const sb = await modal.sandboxes.create(own, busybox());
  await own.stop();
  assert.equal(await sb.wait(), 137);
});

testNew("a sidecar has its own files, and ends by itself or when it is terminated", async () => {
  const sb = await create();
  const [sidecars, image] = [sb.experimentalSidecars, await busybox().build(app)];
  const brief = await sidecars.create("brief", image, { command: ["sh", "-c", "exit 7"] });
  assert.equal(await brief.wait(), 7);

  const side = await sidecars.create("side", image, { command: ["sleep", "600"] });
  await side.filesystem.writeText("mine", "/data/file");
  assert.equal(await sh(sb, "cat /data/file; true"), "");
  await side.mountImage("/copy", await side.snapshotDirectory("/data"));
  assert.equal(await sh(side, "cat /copy/file"), "mine");
  await side.unmountImage("/copy");
  await side.reloadVolumes();
  assert.equal(await sh(await create({}, await side.snapshotFilesystem()), "cat /data/file"), "mine");

  assert.deepEqual((await sidecars.list()).map((each) => each.containerName), ["side"]);
  assert.equal(await (await sidecars.get("side")).poll(), null);
  assert.equal(await side.terminate({ wait: true }), 137);
});

test("a GPU is refused by name", async () => {
  await assert.rejects(create({ gpu: "T4" }), /--ignore-gpu/);
});

testNew("memory snapshots and persistent sandboxes are refused by name", async () => {
  const sb = await create();
  await assert.rejects(sb.experimentalSnapshot(), /memory snapshot/i);
  const restore = async () =>
    modal.sandboxes.experimentalFromSnapshot(await modal.sandboxSnapshots.fromId("sn-1"));
  await assert.rejects(restore, /memory snapshot/i);
  await assert.rejects(create({ experimentalPersistent: true }), /persistent/i);
  await assert.rejects(sb.experimentalPause(), /persistent/i);
  await assert.rejects(sb.experimentalResume(), /persistent/i);
});
