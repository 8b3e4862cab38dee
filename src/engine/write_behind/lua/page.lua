-- Lists pending keys, oldest first, unless another proxy is draining. The lease only spares
-- Postgres repeated work: a lock in Postgres is what keeps drainers apart.
--
-- Arguments: the proxy's name, the last place of interest, how many to skip, and how many to list.
-- Listing none gives up the lease.

local LEASE_MS = 1000
local me = ARGV[3]

if drainer and drainer ~= me and tonumber(drainer_until) > now then
  return {}
end
local names = call('ZRANGE', ORDER, '-inf', ARGV[4], 'BYSCORE', 'LIMIT', ARGV[5], ARGV[6])
if #names > 0 then
  call('HSET', STATE, 'drainer', me, 'drainer_until', expiry(LEASE_MS))
else
  call('HDEL', STATE, 'drainer', 'drainer_until')
end
return names
