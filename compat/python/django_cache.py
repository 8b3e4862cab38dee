"""A Django site with the stock Redis cache backend, under a forced race.

Arguments: the ports of the cache and of Postgres. Prints the pages that it serves afterwards.
"""

import contextlib
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import django
import redis
from django.conf import settings
from django.core.cache import cache
from django.db import connection
from django.http import HttpRequest, HttpResponse
from django.test import Client
from django.urls import path

CACHE_URL = f"redis://127.0.0.1:{sys.argv[1]}"


def show(request: HttpRequest, user: int) -> HttpResponse:
    page = cache.get(f"page:{user}")
    if page is None:
        with connection.cursor() as cursor:
            cursor.execute("SELECT name FROM users WHERE id = %s", [user])
            (page,) = cursor.fetchone()
        cache.set(f"page:{user}", page, timeout=None)
    return HttpResponse(page)


def rename(request: HttpRequest, user: int, name: str) -> HttpResponse:
    with connection.cursor() as cursor:
        cursor.execute("UPDATE users SET name = %s WHERE id = %s", [name, user])
    cache.delete(f"page:{user}")
    return HttpResponse()


urlpatterns = [path("<int:user>", show), path("<int:user>/<name>", rename)]


def page(user: int) -> str:
    return Client().get(f"/{user}").content.decode()


def wait_for_the_follower() -> None:
    # Plain Redis has no such command, and nothing to wait for.
    with contextlib.suppress(redis.ResponseError):
        redis.Redis.from_url(CACHE_URL).execute_command("TL.WAIT")  # type: ignore[no-untyped-call]


def race(user: int, change: Callable[[], object]) -> str:
    """Makes a change between the view's SELECT and its SET, and returns the page after that."""

    def then_change(execute: Callable[..., Any], *arguments: Any) -> Any:
        result = execute(*arguments)
        with ThreadPoolExecutor() as other_thread:
            other_thread.submit(change).result()
        wait_for_the_follower()
        return result

    with connection.execute_wrapper(then_change):
        page(user)
    served = page(user)
    assert cache.get(f"page:{user}") == served, "the page is not cached"
    return served


def rename_behind_the_sites_back() -> None:
    with connection.cursor() as cursor:
        cursor.execute("UPDATE users SET name = 'barbara' WHERE id = 2")


def use_the_rest_of_the_backend() -> None:
    cache.set_many({"page:7": {"a": 1}, "page:8": 8, "other": "plain"}, timeout=300)
    assert cache.get_many(["page:7", "page:9", "other"]) == {"page:7": {"a": 1}, "other": "plain"}
    assert cache.incr("page:8") == 9
    assert not cache.add("page:8", 0)
    assert cache.get_or_set("page:9", "default") == "default"
    assert cache.touch("page:9", 600) and cache.has_key("page:9")
    cache.delete_many(["page:7", "other"])
    assert cache.get("page:7") is None
    cache.clear()
    assert cache.get("page:8") is None


settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["testserver"],
    CACHES={
        "default": {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": CACHE_URL}
    },
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "HOST": "127.0.0.1",
            "PORT": sys.argv[2],
            "USER": "app",
            "NAME": "shop",
        }
    },
)
django.setup()
print(race(1, lambda: Client().post("/1/grace")), race(2, rename_behind_the_sites_back))
use_the_rest_of_the_backend()
