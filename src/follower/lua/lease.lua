-- Goes before each of the follower's scripts.
--
-- Their first arguments: the follower's name, the lease in ms, the step number that it last
-- wrote, its next step number, and an unused epoch.
--
-- Every call moves the step on. If the record does not hold the last one, Redis has lost calls
-- or another follower has been here, and no copy can be vouched for.

local DEPOSED, INTACT, BROKEN = 0, 1, 2
local me, lease_ms, last_step, next_step, new_epoch = ARGV[3], ARGV[4], ARGV[5], ARGV[6], ARGV[7]

local function start_epoch()
  call('HSET', TRUST, 'epoch', new_epoch)
  call('PUBLISH', CHANNEL, 'E')
end

local function renew()
  call('HSET', TRUST, 'leader', me, 'lease_until', expiry(lease_ms), 'step', next_step)
end

local function hold_lease(check_identity)
  local leader, lease_until, step, identity =
    unpack(call('HMGET', TRUST, 'leader', 'lease_until', 'step', 'redis'))
  local same_redis = not check_identity or identity == redis_identity()
  if leader and leader ~= me and tonumber(lease_until) > now and same_redis then
    return DEPOSED
  end
  if leader == me and (step == last_step or not holds('redis-identity')) and same_redis then
    renew()
    return INTACT
  end
  call('DEL', TRUST)
  call('HSET', TRUST, 'redis', redis_identity())
  renew()
  start_epoch()
  return BROKEN
end
