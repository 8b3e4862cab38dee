-- Goes before each write-behind script. docs/write-behind.md describes the format.
--
-- The queue's five keys come before the batch. An entry of PENDING starts with a stamp (16), which
-- each change replaces, and then the stamp that it was created with (16). Only Rust reads the rest.

local FORMAT = '1'
-- Tickets that were never used go all at once, which costs their holders a retry.
local TICKETS_LIFE_MS = 30000
local STATE, PENDING, ORDER, TICKETS, REJECTED = unpack(keys, 1, 5)
keys = { unpack(keys, 6) }

local format, clock, turns_until, drainer, drainer_until =
  unpack(call('HMGET', STATE, 'format', 'clock', 'turns_until', 'drainer', 'drainer_until'))
if format and format ~= FORMAT then
  return redis.error_reply(
    'QUEUEFORMAT the write-behind queue has format ' .. format .. ', and this proxy knows only '
      .. FORMAT .. '; run the version of Throughline that wrote it'
  )
end
-- The place in ORDER of the latest write. It follows Redis's clock, but never goes back.
clock = tonumber(clock) or 0

local function add_tickets(fields_and_values)
  call('HSET', TICKETS, unpack(fields_and_values))
  call('PEXPIRE', TICKETS, TICKETS_LIFE_MS, 'NX')
end

local function read_entries()
  return call('HMGET', PENDING, unpack(keys))
end
