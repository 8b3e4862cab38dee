-- Goes before each write-behind script. docs/internals/queue.md describes the format.
--
-- The queue's five keys come before the batch. An entry of PENDING starts with a stamp (16), which
-- each change replaces, and then the stamp that it was created with (16). In format 2 the next byte
-- is the state of its last part, as format2.rs describes. Only Rust reads the rest.

local OPEN, SEALED, WAITING = 'o', 's', 'w'
-- Tickets that were never used go all at once, which costs their holders a retry.
local TICKETS_LIFE_MS = 30000
local STATE, PENDING, ORDER, TICKETS, REJECTED = unpack(keys, 1, 5)
keys = { unpack(keys, 6) }

local format, format_2_entries, clock, fence, turns_until, drainer, drainer_until = unpack(
  call('HMGET', STATE, 'format', 'format_2_entries', 'clock', 'fence', 'turns_until', 'drainer', 'drainer_until')
)
if format and format ~= '1' and format ~= '2' then
  return redis.error_reply(
    'QUEUEFORMAT the write-behind queue has format ' .. format
      .. ', and this proxy knows only 1 and 2; run the version of Throughline that wrote it'
  )
end
-- The place in ORDER of the latest write. It follows Redis's clock, but never goes back.
clock = tonumber(clock) or 0

-- No write joins a part that was opened by this time.
fence = tonumber(fence) or 0

-- A Redis that has gone back in time may show a part as open which has since landed. `seen` is the
-- highest clock that the proxy has seen on this connection, or '' on a new one.
local function fence_if_restored(seen)
  if seen == '' and holds('behind-fence') or (tonumber(seen) or 0) > clock and holds('behind-clock') then
    clock = math.max(clock, tonumber(seen) or 0)
    fence = clock
    call('HSET', STATE, 'clock', clock, 'fence', fence)
  end
end

local function last_part(entry)
  return sub(entry, 33, 33)
end

-- 1 for an entry of format 2, and 0 for any other or none.
local function count_format_2(entry)
  return entry and last_part(entry) ~= '*' and 1 or 0
end

-- The queue has format 2 only while some entry has, so that an older proxy can use it at other times.
local function note_format(more_in_format_2)
  local count = call('EXISTS', PENDING) == 1 and (format_2_entries or 0) + more_in_format_2 or 0
  call('HSET', STATE, 'format', count > 0 and '2' or '1', 'format_2_entries', count)
end

local function add_tickets(fields_and_values)
  call('HSET', TICKETS, unpack(fields_and_values))
  call('PEXPIRE', TICKETS, TICKETS_LIFE_MS, 'NX')
end

local function read_entries()
  return call('HMGET', PENDING, unpack(keys))
end
