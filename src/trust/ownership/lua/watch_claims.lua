-- Times claims that this proxy lacks. The one key is the ownership record.
--
-- Only time counts during which one proxy has kept watch, so a stopped fleet keeps its claims.
--
-- Arguments: how long a claim lasts unannounced in ms, this proxy's name, 1 to start the watch
-- afresh, and the claims' fields.
-- Returns the fields that have gone unannounced for that long.

local LONGEST_GAP_MS = 10000
local OWNED, life, me, restart = keys[1], tonumber(ARGV[3]), ARGV[4], ARGV[5] == '1'

local watcher, since, last = unpack(call('HMGET', OWNED, '<watch>by', '<watch>since', '<watch>at'))
local unbroken = last and math.abs(now - last) < LONGEST_GAP_MS
if unbroken and watcher ~= me then
  return {}
end
since = unbroken and not restart and math.min(tonumber(since) or now, now) or now
call('HSET', OWNED, '<watch>by', me, '<watch>since', since, '<watch>at', now)

local abandoned = {}
for at = 6, #ARGV do
  local announced = tonumber(call('HGET', OWNED, ARGV[at])) or 0
  if announced > now then
    -- Redis's clock has been set back.
    call('HSET', OWNED, ARGV[at], now)
  elseif now - math.max(announced, since) >= life then
    abandoned[#abandoned + 1] = ARGV[at]
  end
end
return abandoned
