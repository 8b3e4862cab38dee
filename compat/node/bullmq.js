// A BullMQ job that works on cached rows, all through the proxy on the port given as the argument.
import assert from "node:assert/strict";
import { argv } from "node:process";
import { Queue, QueueEvents, Worker } from "bullmq";
import { Redis } from "ioredis";

const connection = { host: "127.0.0.1", port: Number(argv[2]) };
const redis = new Redis(connection);

async function rename({ data: { id, name }, attemptsMade }) {
  await redis.hincrby(`user:${id}`, "visits", 1);
  if (attemptsMade === 0) {
    throw new Error("the first attempt fails, so that the job is retried");
  }
  await redis.del("user:3");
  return redis.getset(`name:${id}`, name);
}

const queue = new Queue("renames", { connection });
const events = new QueueEvents("renames", { connection });
const worker = new Worker("renames", rename, { connection });
await Promise.all([events.waitUntilReady(), worker.waitUntilReady()]);

const job = await queue.add("rename", { id: 1, name: "grace" }, { attempts: 2, delay: 50 });
assert.equal(await job.waitUntilFinished(events), "ada");
assert.equal((await queue.getWorkers()).length, 1);

await Promise.all([worker.close(), events.close(), queue.close(), redis.quit()]);
