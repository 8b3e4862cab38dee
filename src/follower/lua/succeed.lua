-- Takes over from a follower that is handing over, or that is gone and had no stream to lose.
-- The record stays as it is.
--
-- Returns the state of the leadership, the time, and the record.

local predecessor = argument('predecessor')
local leader, handover, slot, lease_until, identity =
  unpack(call('HMGET', TRUST, 'leader', 'handover', 'slot', 'lease_until', 'redis'))
local vacant = leader == predecessor and (handover or not slot and tonumber(lease_until) <= now)
if not vacant or identity ~= redis_identity() then
  return { DEPOSED, now_us }
end
call('HDEL', TRUST, 'handover', 'heir')
renew()
call('PUBLISH', CHANNEL, 'L')
return { INTACT, now_us, call('HGETALL', TRUST) }
