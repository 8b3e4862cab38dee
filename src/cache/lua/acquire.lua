-- Reads copies, and for each miss hands out the right to load.
--
-- Arguments: the epoch, a new token, and one letter for each key's shape.
-- Returns nil in another epoch. Otherwise the time, then two values for each key:
--   the life left in ms, and the copy (nil for a row known to be absent)
--   GRANTED, nil
--   LOADING, the token of the reader that is loading it
--   BUSY, nil: a writer has an intent

local GRANTED, LOADING, BUSY = -1, -2, -3
local shapes = ARGV[5]

if not in_epoch(ARGV[3]) then
  return false
end

local reply, missed, places = { now }, {}, {}
local values = string.find(shapes, 's', 1, true) and call('MGET', unpack(keys)) or {}
for i, key in ipairs(keys) do
  local copy = values[i]
  if sub(shapes, i, i) == 'h' then
    copy = redis.pcall('HGETALL', key)
    copy = #copy > 0 and copy
  end
  if copy then
    reply[2 * i], reply[2 * i + 1] = math.max(call('PTTL', key), 0), copy
  else
    reply[2 * i], reply[2 * i + 1] = GRANTED, false
    missed[#missed + 1] = key
    places[#missed] = 2 * i
  end
end
if #missed == 0 then
  return reply
end

local absent_until = call('HMGET', ABSENT, unpack(missed))
local guards = call('HMGET', GUARDS, unpack(missed))
local granted = 'r' .. ARGV[4] .. expiry(TOKEN_LIFE_MS)
for i, key in ipairs(missed) do
  local guard, at = guards[i], places[i]
  if absent_until[i] and tonumber(absent_until[i]) > now then
    reply[at] = absent_until[i] - now
  elseif not guard then
    set_guard(key, granted)
  elseif intents_of(guard) ~= '' then
    reply[at] = BUSY
  elseif sub(guard, 1, 1) == 'r' and tonumber(sub(guard, 18, 30)) > now then
    reply[at], reply[at + 1] = LOADING, token_of(guard)
  else
    set_guard(key, granted)
  end
end
apply()
return reply
