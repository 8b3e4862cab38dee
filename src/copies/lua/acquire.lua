-- Reads copies, and for each miss hands out the right to load.
--
-- Returns nil in another epoch. Otherwise the time, then for each key one of:
--   the life left in ms, and the copy (nil for a row known to be absent)
--   GRANTED
--   LOADING, and the token of the reader that is loading it
--   BUSY: a writer has an intent

local GRANTED, LOADING, BUSY = -1, -2, -3
local epoch, new_token, shapes = argument('epoch'), argument('token'), argument('shapes')

if not in_epoch(epoch) then
  return false
end

local copies, missed = string.find(shapes, SHAPE.string, 1, true) and call('MGET', unpack(keys)) or {}, {}
local lives = {}
for i = 1, #keys do
  if sub(shapes, i, i) == SHAPE.hash then
    local fields = redis.pcall('HGETALL', keys[i])
    copies[i] = #fields > 0 and fields
  end
  lives[i] = copies[i] and life_of_copy(keys[i])
  if not lives[i] then
    missed[#missed + 1] = keys[i]
  end
end

local absent_until, guards, granted = {}, {}, nil
if #missed > 0 then
  absent_until = call('HMGET', ABSENT, unpack(missed))
  guards = call('HMGET', GUARDS, unpack(missed))
  granted = 'r' .. new_token .. expiry(TOKEN_LIFE_MS)
end

local function judge_miss(key, absent, guard)
  if absent and tonumber(absent) > now then
    return absent - now, false
  elseif guard and intents_of(guard) ~= '' then
    return BUSY
  elseif holds('shared-load') and guard and sub(guard, 1, 1) == 'r' and tonumber(sub(guard, 18, 30)) > now then
    return LOADING, token_of(guard)
  end
  set_guard(key, granted)
  return GRANTED
end

local reply, miss = { now }, 0
for i = 1, #keys do
  local at = #reply
  if lives[i] then
    reply[at + 1], reply[at + 2] = lives[i], copies[i]
  else
    miss = miss + 1
    reply[at + 1], reply[at + 2] = judge_miss(keys[i], absent_until[miss], guards[miss])
  end
end
apply()
return reply
