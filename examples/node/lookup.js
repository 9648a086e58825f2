// Looks up the features on the command line, and prints the answer as JSON.
import { parseArgs } from "node:util";

import { Client } from "./client.js";

const USAGE = `usage: node lookup.js [--timeout-ms MS] HOST:PORT '{"user": [[7], [9]]}'`;

let client;
try {
  const { values, positionals } = parseArgs({
    options: { "timeout-ms": { type: "string", default: "5000" } },
    allowPositionals: true,
  });
  const timeoutMs = Number(values["timeout-ms"]);
  if (positionals.length !== 2 || !(timeoutMs > 0)) throw new Error(USAGE);

  client = new Client(positionals[0], { token: process.env.SHARDBAG_TOKEN });
  const answer = await client.lookup(JSON.parse(positionals[1]), { timeoutMs });
  const plain = (_, value) => (value instanceof Float32Array ? Array.from(value) : value);
  console.log(JSON.stringify(answer, plain));
} catch (error) {
  console.error(`error: ${error.message}`);
  process.exitCode = 1;
} finally {
  client?.close();
}
