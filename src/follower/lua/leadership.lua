-- Goes before each of the follower's scripts.
--
-- Every call moves the step on. If the record does not hold the last one, Redis has lost calls
-- or another follower has been here, and no copy can be trusted.

local DEPOSED, INTACT, EMPTIED = 0, 1, 2
local me, lease_ms = argument('follower'), argument('lease_ms')
local last_step, next_step = argument('last_step'), argument('next_step')
-- Used only if this call starts an epoch.
local new_epoch = argument('new_epoch')

local function start_epoch()
  call('HSET', TRUST, 'epoch', new_epoch)
  call('PUBLISH', CHANNEL, 'E')
end

local function renew()
  call('HSET', TRUST, 'leader', me, 'lease_until', expiry(lease_ms), 'step', next_step)
end

local function hold_leadership(check_identity)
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
  return EMPTIED
end
