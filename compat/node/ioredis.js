// ioredis at its defaults, against the proxy on the port given as the argument.
import assert from "node:assert/strict";
import { once } from "node:events";
import { argv } from "node:process";
import { Redis } from "ioredis";

const redis = new Redis(Number(argv[2]), "127.0.0.1");

assert.deepEqual(await redis.mget("name:1", "name:404", "plain"), ["ada", null, null]);
assert.deepEqual({ ...(await redis.hgetall("user:3")) }, { name: "cy", visits: "0" });
assert.deepEqual(await redis.multi().set("name:1", "grace").hincrby("user:1", "visits", 2).exec(), [
  [null, "OK"],
  [null, 2],
]);
assert.deepEqual(await redis.pipeline().del("user:3").exists("user:3").incr("plain").exec(), [
  [null, 1],
  [null, 0],
  [null, 1],
]);

redis.defineCommand("double", { numberOfKeys: 1, lua: "return redis.call('get', KEYS[1]) * 2" });
assert.equal(await redis.double("plain"), 2);

const subscriber = redis.duplicate();
await subscriber.psubscribe("*");
const message = once(subscriber, "pmessage");
await redis.hset("user:2", "email", "new@example.com");
await redis.publish("news", "hello");
assert.deepEqual(await message, ["*", "news", "hello"]);

await Promise.all([redis.quit(), subscriber.quit()]);
