-- Lists pending keys, oldest first, unless another proxy is draining. The lease only spares
-- Postgres repeated work: a lock in Postgres is what keeps drainers apart.

local LEASE_MS = 1000

local me, last_place = argument('proxy'), argument('last_place')
-- A count of 0 lists nothing, which gives up the lease.
local skip, count = argument('skip'), argument('count')

if drainer and drainer ~= me and tonumber(drainer_until) > now then
  return {}
end
local names = call('ZRANGE', ORDER, '-inf', last_place, 'BYSCORE', 'LIMIT', skip, count)
if #names > 0 then
  call('HSET', STATE, 'drainer', me, 'drainer_until', expiry(LEASE_MS))
else
  call('HDEL', STATE, 'drainer', 'drainer_until')
end
return names
