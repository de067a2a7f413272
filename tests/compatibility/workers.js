// Worker threads that keep the engine, its compilers and its native libraries allocating.
const { Worker, isMainThread, parentPort, workerData } = require("node:worker_threads");
const { createHash } = require("node:crypto");
const { execFileSync } = require("node:child_process");
const { once } = require("node:events");
const zlib = require("node:zlib");

function computeChecksum(seed) {
  const hash = createHash("sha256");
  for (let i = 0; i < 2000; i++) {
    const rows = Array.from({ length: i % 100 }, (_, j) => ({ id: seed * j, name: `row ${i}` }));
    const bytes = Buffer.allocUnsafeSlow(1 + (i % 5000)).fill(JSON.stringify(structuredClone(rows)));
    hash.update(zlib.inflateSync(zlib.deflateSync(bytes)));
    hash.update(String(new Function("x", `return x * ${i}`)(seed)));
    hash.update(String(new RegExp(`row ${i}+`).test(bytes)));
  }
  return hash.digest("hex");
}

async function main() {
  const workers = [1, 2, 3, 4].map((seed) => new Worker(__filename, { workerData: seed }));
  const digests = await Promise.all(workers.map((worker) => once(worker, "message")));
  process.stdout.write(execFileSync("cksum", { input: digests.join() }));
}

if (isMainThread) main();
else parentPort.postMessage(computeChecksum(workerData));
