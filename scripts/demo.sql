CREATE ROLE app LOGIN REPLICATION;
CREATE DATABASE shop OWNER app;
\connect shop app

CREATE TABLE users (
    id bigint PRIMARY KEY,
    name text,
    email text UNIQUE,
    visits bigint NOT NULL DEFAULT 0 CHECK (visits >= 0)
);
INSERT INTO users (id, name, email) VALUES
    (1, 'Ada', 'ada@example.com'),
    (2, 'Grace', 'grace@example.com'),
    (3, 'Edsger', 'edsger@example.com');
