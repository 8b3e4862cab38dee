-- Times claims that this proxy lacks. The one key is the ownership record.
--
-- Only time counts during which one proxy has kept watch, so a stopped fleet keeps its claims.
--
-- Returns the fields that have gone unannounced for that long.

local LONGEST_GAP_MS = 10000
local OWNED = keys[1]
-- How long a claim lasts unannounced.
local life = tonumber(argument('life_ms'))
local me = argument('proxy')
local restart = argument('restart') == '1'

local watcher, since, last = unpack(call('HMGET', OWNED, '<watch>by', '<watch>since', '<watch>at'))
local unbroken = last and math.abs(now - last) < LONGEST_GAP_MS
if unbroken and watcher ~= me then
  return {}
end
since = unbroken and not restart and math.min(tonumber(since) or now, now) or now
call('HSET', OWNED, '<watch>by', me, '<watch>since', since, '<watch>at', now)

local abandoned = {}
while has_arguments() do
  local field = argument('field')
  local announced = tonumber(call('HGET', OWNED, field)) or 0
  if announced > now then
    -- Redis's clock has been set back.
    call('HSET', OWNED, field, now)
  elseif now - math.max(announced, since) >= life then
    abandoned[#abandoned + 1] = field
  end
end
return abandoned
