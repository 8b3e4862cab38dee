-- Keeps the roster of the proxies that hold read leases, which is one field of TRUST.
--
-- Returns the time; 1 if the caller may hold a lease; 1 if a proxy of the first release is connected;
-- for how many more ms the roster may lack a holder; and each other holder with the ms left of its lease.

-- 'look', 'renew' or 'resign'.
local action = argument('action')
local name = argument('name')
local ack_request = argument('ack_request')
local lease_ms = tonumber(argument('lease_ms'))
-- How long a proxy relies on what this script returns.
local view_ms = tonumber(argument('view_ms'))

local packed = call('HGET', TRUST, 'holders')
local roster = packed and cmsgpack.unpack(packed) or { since = now, holders = {} }
local holders = roster.holders

-- If Redis's clock is set back, no time may stay far ahead of it.
roster.since = math.min(roster.since, now)
for holder, entry in pairs(holders) do
  entry.since, entry.renewed = math.min(entry.since, now), math.min(entry.renewed, now)
  if entry.renewed + entry.lease_ms + view_ms <= now then
    holders[holder] = nil
  end
end

local listeners = redis.pcall('PUBSUB', 'NUMSUB', CHANNEL, NEWER_CHANNEL)
local has_older = listeners.err or listeners[2] > listeners[4]

local granted = false
if action == 'renew' and not (has_older and holds('lease-older')) then
  local since = holders[name] and holders[name].since or now
  holders[name] = { since = since, renewed = now, lease_ms = lease_ms }
  granted = now > since + view_ms or not holds('lease-probation')
elseif action == 'resign' then
  holders[name] = nil
end

local updated = cmsgpack.pack(roster)
if updated ~= packed then
  call('HSET', TRUST, 'holders', updated)
end
ask_for_acks(ack_request)

-- Times are rounded down to a millisecond, which the 1 makes up for.
local others = {}
for holder, entry in pairs(holders) do
  if holder ~= name then
    others[#others + 1] = holder
    others[#others + 1] = entry.renewed + entry.lease_ms + 1 - now
  end
end
local incomplete_for = roster.since + math.max(lease_ms, view_ms) + 1 - now
return { now, granted and 1 or 0, has_older and 1 or 0, incomplete_for, others }
