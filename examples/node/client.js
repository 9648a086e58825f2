// A small client for pooled, unweighted features. See docs/clients/other-languages.md.
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const definition = protoLoader.loadSync("shardbag/v1/embeddings.proto", {
  includeDirs: [fileURLToPath(new URL("../../protos", import.meta.url))],
  longs: String, // A Number holds only 53 bits.
  defaults: true,
});
const { Embeddings } = grpc.loadPackageDefinition(definition).shardbag.v1;

export class Client {
  #stub;
  #metadata = new grpc.Metadata();

  /** For TLS, give `credentials: grpc.credentials.createSsl(...)`. */
  constructor(address, { token, credentials = grpc.credentials.createInsecure() } = {}) {
    // gRPC refuses replies over 4 MiB unless its limit is raised.
    const options = { "grpc.max_receive_message_length": 512 * 2 ** 20 };
    this.#stub = new Embeddings(address, credentials, options);
    if (token) this.#metadata.set("authorization", `Bearer ${token}`);
  }

  /**
   * Pools one bag of ids for each feature and sample, as in `{ history: [[3, 4], []] }`.
   * Resolves to `{ version, outputs }`, where each output is one Float32Array for each sample.
   */
  async lookup(features, { timeoutMs = 5000 } = {}) {
    const call = promisify(this.#stub.lookup).bind(this.#stub);
    const deadline = Date.now() + timeoutMs;
    return decodeReply(await call(encodeRequest(features), this.#metadata, { deadline }));
  }

  close() {
    this.#stub.close();
  }
}

function encodeRequest(features) {
  const keys = Object.keys(features);
  const batchSize = Object.values(features)[0]?.length ?? 0;
  for (const key of keys) {
    const bags = features[key];
    if (!Array.isArray(bags) || bags.length !== batchSize || !bags.every(Array.isArray)) {
      throw new TypeError(`feature '${key}' must have one array of ids for each sample`);
    }
  }
  const bags = Object.values(features).flat();
  const lengths = Buffer.alloc(4 * bags.length);
  bags.forEach((bag, at) => lengths.writeInt32LE(bag.length, 4 * at));
  const ids = bags.flatMap((bag) => Array.from(bag, toInt64));
  const values = Buffer.alloc(8 * ids.length);
  ids.forEach((id, at) => values.writeBigInt64LE(id, 8 * at));
  return { batchSize, features: [{ keys, lengths, values }] };
}

/** A Number past 2^53 has already been rounded, and would quietly get another id's row. */
function toInt64(id) {
  const isDigits = typeof id === "string" && /^-?\d+$/.test(id);
  if (!(typeof id === "bigint" || isDigits || Number.isSafeInteger(id))) {
    throw new TypeError(`id ${id} is not an exact integer: give a large id as a BigInt or a string`);
  }
  const exact = BigInt(id);
  if (exact < -(2n ** 63n) || exact >= 2n ** 64n) {
    throw new RangeError(`id ${id} does not fit in 64 bits`);
  }
  return BigInt.asIntN(64, exact); // An unsigned id is sent as the same 64 bits.
}

function decodeReply({ keys, dims, batchSize, values, sequences, version }) {
  if (sequences.length > 0) {
    throw new Error(`output '${sequences[0].name}' is a sequence, which this example cannot read`);
  }
  // `values` may start at any byte of a larger buffer, and a Float32Array must start at a multiple
  // of four. A DataView reads from anywhere, and is little-endian on any machine if told so.
  const view = new DataView(values.buffer, values.byteOffset, values.length);
  const floats = new Float32Array(values.length / 4);
  for (let at = 0; at < floats.length; at++) floats[at] = view.getFloat32(4 * at, true);

  const width = dims.reduce((sum, dim) => sum + dim, 0);
  let column = 0;
  const outputs = keys.map((key, at) => {
    const rows = Array.from({ length: batchSize }, (_, sample) => {
      const start = sample * width + column;
      return floats.subarray(start, start + dims[at]);
    });
    column += dims[at];
    return [key, rows];
  });
  return { version, outputs: Object.fromEntries(outputs) };
}
