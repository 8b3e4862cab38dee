-- Reads pending entries for writers. A key with none gets a ticket, which the next write to it takes
-- away. So a ticket that is still there shows that no write has been queued and drained meanwhile.
--
-- Arguments: a new ticket; an epoch; a letter for each key whose copy may stand in for a missing
-- entry: s for a string, h for a hash, and any other for none; and the clock as the proxy last saw it.
-- Returns the time, the clock, the fence, for each key its entry or its ticket, and for each key
-- that copy or nil.

fence_if_restored(ARGV[6])
local found, ticket, issued = read_entries(), ARGV[3], {}
local tickets = call('HMGET', TICKETS, unpack(keys))
local copies, shapes = {}, ARGV[4] ~= '' and in_epoch(ARGV[4]) and ARGV[5] or ''
for i, key in ipairs(keys) do
  local shape = not found[i] and shapes ~= '' and life_of_copy(key) and sub(shapes, i, i)
  copies[i] = shape == 's' and redis.pcall('GET', key) or shape == 'h' and redis.pcall('HGETALL', key)
  if not found[i] and not tickets[i] then
    local count = #issued
    issued[count + 1], issued[count + 2] = key, ticket
  end
  found[i] = found[i] or tickets[i] or ticket
end
if #issued > 0 then
  add_tickets(issued)
end
return { now, clock, fence, found, copies }
