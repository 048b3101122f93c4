// Uses the store from Node, with deadlines, retries, idempotency keys and a watch.

import { randomUUID } from "node:crypto";
import { join } from "node:path";
import { Metadata, credentials, loadPackageDefinition } from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";
import serviceConfig from "../service-config.json" with { type: "json" };

const protoPath = join(import.meta.dirname, "../../proto/raincheck/store/v1/store.proto");
const { raincheck } = /** @type {import("./generated/store.js").ProtoGrpcType} */ (
  /** @type {unknown} */ (loadPackageDefinition(loadSync(protoPath, { longs: String, defaults: true })))
);

const store = new raincheck.store.v1.StoreService(
  process.argv[2] ?? "127.0.0.1:50051",
  credentials.createInsecure(),
  { "grpc.service_config": JSON.stringify(serviceConfig) },
);

/** Returns the options for one call. One deadline covers all of its attempts. */
const createCallOptions = () => ({ deadline: Date.now() + 10_000 });

/**
 * Returns metadata for one write. Retries reuse its key, so the write applies once.
 * @returns {Metadata}
 */
function createIdempotencyMetadata() {
  const metadata = new Metadata();
  metadata.set("idempotency-key", randomUUID());
  return metadata;
}

/**
 * @template Response
 * @param {(callback: import("@grpc/grpc-js").requestCallback<Response>) => void} startCall
 * @returns {Promise<Response>}
 */
function callUnary(startCall) {
  return new Promise((resolve, reject) =>
    startCall((error, response) => (response ? resolve(response) : reject(error))),
  );
}

const value = Buffer.from("hello from Node");
/** @type {import("./generated/raincheck/store/v1/PutResponse.js").PutResponse__Output} */
const putResponse = await callUnary((callback) =>
  store.put({ key: "greeting", value }, createIdempotencyMetadata(), createCallOptions(), callback),
);

/** @type {import("./generated/raincheck/store/v1/GetResponse.js").GetResponse__Output} */
const getResponse = await callUnary((callback) => store.get({ key: "greeting" }, createCallOptions(), callback));
console.log(getResponse.entry?.value.toString());

/** @type {import("./generated/raincheck/store/v1/IncrementResponse.js").IncrementResponse__Output} */
const incrementResponse = await callUnary((callback) =>
  store.increment({ key: "visits", delta: 1 }, createIdempotencyMetadata(), createCallOptions(), callback),
);
console.log("visits:", incrementResponse.value);

// To resume after an error, watch again after the last response's nonzero revision.
const responses = store.watch({ key: "visits", afterRevision: putResponse.revision }, createCallOptions());
for await (const { events } of responses) {
  if (events.length > 0) {
    console.log("watched:", events[0].key, events[0].value.toString());
    break;
  }
}
responses.cancel();

store.close();
