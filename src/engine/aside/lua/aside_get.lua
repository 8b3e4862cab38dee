-- Reads strings and records the misses, or does neither while a client should wait for a key.
--
-- Returns nil to wait. Otherwise two values for each key. The first is the string, nil, or 1 for a
-- value of another type. The second is its life in ms.

local trusted = in_epoch(argument('epoch'))
local waited = tonumber(argument('waited_ms'))
-- Strings with a shorter life get this one.
local life = tonumber(argument('life_ms'))

local function read_key_arguments(record)
  record.reads = argument('reads')
end

local copies, reply, is_missing, any_missing = trusted and call('MGET', unpack(keys)) or {}, {}, {}, false
for i, key in ipairs(keys) do
  local left = trusted and call('PTTL', key) or MISSING
  is_missing[i] = left == MISSING
  any_missing = any_missing or is_missing[i]
  reply[2 * i - 1], reply[2 * i] = copies[i] or not is_missing[i], left
end
if not any_missing and life == 0 then
  return reply
end

local records, missed = read_records(read_key_arguments), {}
for i, record in ipairs(records) do
  if is_missing[i] then
    if trusted and must_wait(record, waited) then
      return false
    end
    missed[#missed + 1] = record
  end
end
open_misses(missed)
for i, record in ipairs(records) do
  if copies[i] and life > 0 then
    lengthen(record, life, NEVER)
    reply[2 * i] = call('PTTL', record.key)
  end
end
write_records(records)
return reply
