import assert from "node:assert/strict";
import { connect } from "node:net";
import { text } from "node:stream/consumers";
import { test } from "node:test";
import { create, eventually, sdk, sh, testNew } from "./support.js";

const command = ["sh", "-c", "echo served > /tmp/index.html; exec httpd -f -p 8080 -h /tmp"];
const get = async (url, headers) => (await fetch(url, { headers })).text();

test("a tunnel carries HTTPS that Node trusts, and raw TCP", async () => {
  const sb = await create({ command, unencryptedPorts: [8080] });
  const tunnel = (await sb.tunnels())[8080];
  assert.equal(await eventually(() => get(tunnel.url)), "served\n");

  const [host, port] = tunnel.tcpSocket;
  const socket = connect(port, host);
  socket.write("GET / HTTP/1.0\r\n\r\n");
  assert.match(await text(socket), /served\n$/);
});

test("a connect token opens port 8080", async () => {
  const { url, token } = await (await create({ command })).createConnectToken();
  const headers = { authorization: `Bearer ${token}` };
  await eventually(async () => assert.equal(await get(url, headers), "served\n"));
  assert.equal((await fetch(url)).status, 401);
});

testNew("the network policy of a running sandbox is replaced", async () => {
  const open = { outboundCidrAllowlist: ["0.0.0.0/0"], outboundDomainAllowlist: ["*"] };
  const sb = await create(open);
  const probe = `nc -w 5 host.sandlot.internal ${process.env.HOST_PORT} -e true; echo $?`;
  assert.equal(await sh(sb, probe), "0\n");
  await sb.updateNetworkPolicy({ outboundCidrAllowlist: [], outboundDomainAllowlist: [] });
  assert.equal(await sh(sb, probe), "1\n");
});

testNew("header replacement is refused by name", async () => {
  const replacement = { domain: "example.test", headers: { a: "b" } };
  const policy = new sdk.ExperimentalOutboundPolicy().withHeaderReplacement(replacement);
  await assert.rejects((await create()).experimentalUpdateOutboundPolicy(policy), /TLS|header/i);
});
