import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { readFile, writeFile } from "node:fs/promises";
import { test } from "node:test";
import { create, isOld, modal, sdk, sh, testNew, testOld, unique } from "./support.js";

test("text and bytes are written and read back", async () => {
  const files = (await create()).filesystem;
  await files.writeText("héllo", "/new/folder/text");
  assert.equal(await files.readText("/new/folder/text"), "héllo");
  const data = randomBytes(100_000);
  await files.writeBytes(data, "/bytes");
  assert.ok(data.equals(await files.readBytes("/bytes")));
});

test("a local file is copied in and out", async () => {
  const files = (await create()).filesystem;
  const [data, sent, received] = [randomBytes(5 << 20), unique(), unique()];
  await writeFile(sent, data);
  await files.copyFromLocal(sent, "/copy");
  await files.copyToLocal("/copy", received);
  assert.ok(data.equals(await readFile(received)));
});

test("folders are made, listed, examined and removed", async () => {
  const files = (await create()).filesystem;
  await files.makeDirectory("/top/b");
  await files.writeText("four", "/top/a");
  const entries = (await files.listFiles("/top")).map(({ name, type }) => `${type} ${name}`);
  assert.deepEqual(entries, ["file a", "directory b"]);
  const { size, owner } = await files.stat("/top/a");
  assert.deepEqual([size, owner], [4, "root"]);
  await files.remove("/top", { recursive: true });
  await assert.rejects(files.stat("/top"), sdk.SandboxFilesystemNotFoundError);
});

test("each kind of failure has its own error", async () => {
  const files = (await create()).filesystem;
  await assert.rejects(files.readText("/etc"), sdk.SandboxFilesystemIsADirectoryError);
  await assert.rejects(files.writeText("x", "/etc/passwd/x"), sdk.SandboxFilesystemNotADirectoryError);
  await assert.rejects(files.remove("/etc"), sdk.SandboxFilesystemDirectoryNotEmptyError);
  await assert.rejects(
    files.makeDirectory("/etc", { createParents: false }),
    sdk.SandboxFilesystemPathAlreadyExistsError,
  );
});

testNew("a watch reports a new file", async () => {
  const sb = await create();
  await sb.exec(["sh", "-c", "while sleep 0.05; do touch /tmp/new; rm /tmp/new; done"]);
  const events = sb.filesystem.watch("/tmp", { filter: ["Create"] })[Symbol.asyncIterator]();
  assert.deepEqual((await events.next()).value.paths, ["/tmp/new"]);
  await events.return();
});

testOld("the legacy file API is refused, as on Modal", async () => {
  await assert.rejects((await create()).open("/tmp/file", "w"), /no longer supported.*0\.7\.6/);
});

test("a named volume carries files from one sandbox to the next, until it is deleted", async () => {
  const name = unique();
  const volume = await modal.volumes.fromName(name, { createIfMissing: true });
  const command = ["sh", "-c", "echo kept > /v/file"];
  const volumes = { "/v": volume.withMountOptions({ subPath: "/sub" }) };
  assert.equal(await (await create({ command, volumes })).wait(), 0);

  const found = await modal.volumes.fromName(name);
  const readOnly = isOld ? found.readOnly() : found.withMountOptions({ readOnly: true });
  if (isOld) assert.ok(readOnly.isReadOnly);
  const reader = await create({ volumes: { "/v": readOnly } });
  assert.match(await sh(reader, "cat /v/sub/file; touch /v/x 2>&1; true"), /^kept\n.*Read-only/);
  await reader.terminate({ wait: true });

  await modal.volumes.delete(name);
  await assert.rejects(modal.volumes.fromName(name), sdk.NotFoundError);
});

test("an ephemeral volume can be mounted", async () => {
  const volume = await modal.volumes.ephemeral();
  try {
    assert.equal(await sh(await create({ volumes: { "/v": volume } }), "touch /v/x; ls /v"), "x\n");
  } finally {
    volume.closeEphemeral();
  }
});

testNew("a running sandbox sees another's writes only after both have reloaded", async () => {
  const volumes = { "/v": await modal.volumes.fromName(unique(), { createIfMissing: true, version: 2 }) };
  const [writer, reader] = [await create({ volumes }), await create({ volumes })];
  await sh(reader, "true");
  await sh(writer, "touch /v/file");
  await writer.reloadVolumes();
  assert.equal(await sh(reader, "ls /v"), "");
  await reader.reloadVolumes();
  assert.equal(await sh(reader, "ls /v"), "file\n");
});
