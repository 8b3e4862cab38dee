#!lua flags=allow-oom
-- Runs a client's FLUSHALL, FLUSHDB or SWAPDB, and carries the queue across it in the same step.
-- It runs as the client, and stands alone: it copies the keys whatever their format.
--
-- KEYS are the queue's.

-- The queue's database, or '' for the current one.
local database = ARGV[1]

for _, key in ipairs(KEYS) do
  if not (redis.acl_check_cmd('RESTORE', key, 0, '') and redis.acl_check_cmd('UNLINK', key)) then
    return redis.error_reply('NOPERM keeping the write-behind queue needs RESTORE and UNLINK on ' .. key)
  end
end
if database ~= '' then
  redis.call('SELECT', database)
end
local saved = {}
for i, key in ipairs(KEYS) do
  saved[i] = { dump = redis.call('DUMP', key), life = math.max(redis.call('PTTL', key), 0) }
end
redis.call('UNLINK', unpack(KEYS))
-- The remaining arguments are the client's command.
local reply = redis.pcall(unpack(ARGV, 2))
-- A swap may have brought in an old queue.
redis.call('UNLINK', unpack(KEYS))
for i, key in ipairs(KEYS) do
  if saved[i].dump then
    redis.call('RESTORE', key, saved[i].life, saved[i].dump)
  end
end
return reply
