-- Reads pending entries for writers. A key with none gets a ticket, which the next write to it takes
-- away. So a ticket that is still there shows that no write has been queued and drained meanwhile.
--
-- Returns the time, the clock, the fence, for each key its entry or its ticket, and for each key
-- its copy or nil.

local ticket, epoch = argument('ticket'), argument('epoch')
-- The shape of each key whose copy may stand in for a missing entry, and `no_copy` for the others.
local wanted_shapes = argument('shapes')
local seen_clock = argument('seen_clock')

fence_if_restored(seen_clock)
local found, issued = read_entries(), {}
local tickets = call('HMGET', TICKETS, unpack(keys))
local copies, shapes = {}, epoch ~= '' and in_epoch(epoch) and wanted_shapes or ''
for i, key in ipairs(keys) do
  local shape = not found[i] and shapes ~= '' and life_of_copy(key) and sub(shapes, i, i)
  copies[i] = shape == SHAPE.string and redis.pcall('GET', key)
    or shape == SHAPE.hash and redis.pcall('HGETALL', key)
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
