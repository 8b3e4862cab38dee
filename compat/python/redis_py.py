"""redis-py at its defaults, against the proxy on the port given as the argument."""

import sys

import redis
from redis.cache import CacheConfig
from redis.client import Pipeline


def rows(client: redis.Redis) -> None:
    assert client.get("name:1") == b"ada"
    assert client.mget("name:2", "name:404", "plain") == [b"bob", None, None]
    assert client.hgetall("user:3") == {b"name": b"cy", b"visits": b"0"}
    transaction = client.pipeline()
    transaction.set("name:1", "grace")
    transaction.hincrby("user:1", "visits")
    transaction.hget("user:1", "name")
    assert transaction.execute() == [True, 1, b"grace"]
    assert client.delete("user:3") == 1


def optimistic_update(client: redis.Redis) -> None:
    attempts: list[object] = []

    def count_visit(transaction: Pipeline) -> None:
        attempts.append(transaction.hget("user:1", "visits"))
        if len(attempts) == 1:
            client.hset("user:1", "email", "rival@example.com")
        transaction.multi()
        transaction.hincrby("user:1", "visits")

    client.transaction(count_visit, "user:1")
    assert attempts == [b"1", b"1"]


def plain_keys(client: redis.Redis) -> None:
    with client.lock("lock", timeout=10):
        assert client.register_script("return redis.call('incr', KEYS[1])")(["plain"]) == 1
    subscriber = client.pubsub()
    subscriber.subscribe("news")
    assert subscriber.get_message(timeout=10)["type"] == "subscribe"
    assert client.publish("news", "hello") == 1
    assert subscriber.get_message(timeout=10)["data"] == b"hello"
    assert [key for key in client.scan_iter() if not key.startswith((b"user:", b"name:"))] == [
        b"plain"
    ]


def client_side_cache(client: redis.Redis, port: int) -> None:
    # redis-py refuses to cache on older servers.
    info = client.info("server")
    version = tuple(int(part) for part in info["redis_version"].split("."))
    if version < (7, 4):
        return
    caching = redis.Redis(host="127.0.0.1", port=port, protocol=3, cache_config=CacheConfig())
    assert caching.hget("user:2", "email") == b"bob@example.com"
    client.hset("user:2", "email", "new@example.com")
    caching.ping()
    assert caching.hget("user:2", "email") == b"new@example.com"


def main() -> None:
    port = int(sys.argv[1])
    client = redis.Redis(host="127.0.0.1", port=port)
    rows(client)
    optimistic_update(client)
    plain_keys(client)
    client_side_cache(client, port)


if __name__ == "__main__":
    main()
