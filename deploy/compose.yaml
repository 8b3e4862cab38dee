# A trial on one machine:
#   docker compose -f deploy/compose.yaml up --build
#   redis-cli -p 6380 HGETALL user:1
name: throughline

services:
  throughline:
    build: ..
    read_only: true
    cap_drop: [ALL]
    stop_grace_period: 15s
    environment:
      THROUGHLINE_LISTEN: 0.0.0.0:6380
      THROUGHLINE_HTTP_LISTEN: 0.0.0.0:9380
      THROUGHLINE_REDIS_URL: redis://redis:6379
      THROUGHLINE_POSTGRES_URL: postgres://app:trial@postgres/shop
    volumes:
      - ../config.example.toml:/etc/throughline/throughline.toml:ro
    ports:
      - 127.0.0.1:6380:6380
      - 127.0.0.1:9380:9380
    depends_on:
      postgres: { condition: service_healthy }
      redis: { condition: service_healthy }

  postgres:
    image: postgres:18
    command: [postgres, -c, wal_level=logical]
    environment:
      POSTGRES_USER: app
      POSTGRES_PASSWORD: trial
      POSTGRES_DB: shop
    configs:
      - source: schema
        target: /docker-entrypoint-initdb.d/schema.sql
    healthcheck:
      # Over TCP, which stays closed until the schema is loaded.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, app, --dbname, shop]
      interval: 1s
      retries: 60

  redis:
    image: redis:8
    command: [redis-server, --maxmemory, 256mb, --maxmemory-policy, volatile-lru]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 1s
      retries: 60

configs:
  schema:
    content: |
      CREATE TABLE users (
          id bigint PRIMARY KEY,
          name text,
          email text UNIQUE,
          visits bigint NOT NULL DEFAULT 0
      );
      INSERT INTO users (id, name, email) VALUES (1, 'Ada', 'ada@example.com');
