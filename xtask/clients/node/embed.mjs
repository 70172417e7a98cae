// Sentence embeddings through transformers.js, which runs on onnxruntime-node.

import { basename, dirname } from "node:path";
import { env, pipeline } from "@huggingface/transformers";

const folder = process.argv[2];
env.allowRemoteModels = false;
env.localModelPath = dirname(folder);
const extract = await pipeline("feature-extraction", basename(folder), { dtype: "fp32" });
const texts = ["The boat leaves at dawn.", "Bring two oars, a rope, and something to eat.", "Who has the map?"];

let quickest = Infinity;
let vectors;
for (let run = 0; run < 10; run++) {
  const start = performance.now();
  vectors = await extract(texts, { pooling: "mean", normalize: true });
  quickest = Math.min(quickest, performance.now() - start);
}
console.log(quickest / 1000, vectors.data.join(" "));
await extract.dispose();
