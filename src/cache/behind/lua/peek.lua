-- Reads pending entries. A key with none gets a ticket, which the next write to it takes away. So
-- a ticket that is still there shows that no write has been queued and drained meanwhile.
--
-- Argument: a new ticket, or '' if none are wanted.
-- Returns the time, then for each key its entry, its ticket or ''.

local found, ticket, issued = read_entries(), ARGV[3], {}
local tickets = ticket ~= '' and call('HMGET', TICKETS, unpack(keys)) or {}
for i, key in ipairs(keys) do
  if not found[i] and not tickets[i] and ticket ~= '' then
    local count = #issued
    issued[count + 1], issued[count + 2] = key, ticket
  end
  found[i] = found[i] or tickets[i] or ticket
end
if #issued > 0 then
  add_tickets(issued)
end
return { now, found }
