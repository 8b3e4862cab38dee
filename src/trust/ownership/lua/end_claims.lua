-- Deletes copies of abandoned claims, or ends the claims. The keys are the ownership record, and
-- then the copies.
--
-- Arguments: how long a claim lasts unannounced in ms, 'purge' or 'end', and then each claim's
-- field and its map's key pattern.
-- Returns 1, or 0 if a proxy has announced one of the claims since it was judged.

local OWNED, life, step = keys[1], tonumber(ARGV[3]), ARGV[4]

local all_stand, patterns = true, {}
for at = 5, #ARGV, 2 do
  local announced = tonumber(call('HGET', OWNED, ARGV[at]))
  if announced and now - announced < life then
    return 0
  end
  all_stand = all_stand and announced ~= nil
  patterns[ARGV[at + 1]] = true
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

for at = 5, #ARGV, 2 do
  if call('HDEL', OWNED, ARGV[at]) == 1 then
    call('HSET', OWNED, '<ended>' .. redis.sha1hex(ARGV[at]), now)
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
