-- Deletes copies of abandoned claims, or ends the claims. The keys are the ownership record, and
-- then the copies.
--
-- Returns 1, or 0 if a proxy has announced one of the claims since it was judged.

local OWNED = keys[1]
-- How long a claim lasts unannounced.
local life = tonumber(argument('life_ms'))
-- 'purge' or 'end'.
local step = argument('step')

local all_stand, fields, patterns = true, {}, {}
while has_arguments() do
  local field, pattern = argument('field'), argument('pattern')
  local announced = tonumber(call('HGET', OWNED, field))
  if announced and now - announced < life then
    return 0
  end
  all_stand = all_stand and announced ~= nil
  fields[#fields + 1] = field
  patterns[pattern] = true
end

if step == 'purge' then
  -- Once another proxy has ended a claim, its keys may be plain ones.
  for i = 2, all_stand and #keys or 0 do
    -- Every copy expires.
    if call('PTTL', keys[i]) >= 0 then
      call('UNLINK', keys[i])
    end
  end
  return 1
end

for _, field in ipairs(fields) do
  if call('HDEL', OWNED, field) == 1 then
    call('HSET', OWNED, '<ended>' .. redis.sha1hex(field), now)
  end
end
-- With no follower, nobody has withdrawn these maps, and the next could inherit them unpurged.
if (tonumber(call('HGET', TRUST, 'lease_until')) or 0) <= now then
  local record = call('HGETALL', TRUST)
  for at = 1, #record, 2 do
    if sub(record[at], 1, 4) == 'map:' and patterns[record[at + 1]] then
      call('HDEL', TRUST, record[at])
    end
  end
end
call('PUBLISH', CHANNEL, 'L')
return 1
