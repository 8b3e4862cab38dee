// node-redis at its defaults, against the proxy on the port given as the argument.
import assert from "node:assert/strict";
import { argv } from "node:process";
import { createClient, WatchError } from "redis";

const redis = await createClient({ url: `redis://127.0.0.1:${argv[2]}` }).connect();
const other = await redis.duplicate().connect();

assert.deepEqual(await redis.mGet(["name:1", "name:404", "plain"]), ["ada", null, null]);
assert.deepEqual({ ...(await redis.hGetAll("user:3")) }, { name: "cy", visits: "0" });
assert.equal(await redis.del("user:3"), 1);

await redis.watch("name:1");
await other.set("name:1", "rival");
await assert.rejects(redis.multi().set("name:1", "lost").exec(), WatchError);
const transaction = redis.multi().set("name:1", "grace").hIncrBy("user:1", "visits", 2);
assert.deepEqual(await transaction.exec(), ["OK", 2]);

const popped = other.blPop("queue", 0);
await redis.rPush("queue", "job");
assert.equal((await popped).element, "job");

await Promise.all([redis.close(), other.close()]);
