-- Reads pending entries for readers, any number of them at one instant. peek.lua explains tickets.
--
-- Returns the time, and for each key its entry, its ticket or ''.

-- Lua unpacks at most 8,000 values at once, and a ticket needs two.
local CHUNK = 3000
-- A new ticket, or '' if none are wanted.
local ticket = argument('ticket')

local found = {}
while has_arguments() do
  -- These are only fields of the queue's hashes here, so they are not among KEYS.
  local names, issued = {}, {}
  while #names < CHUNK and has_arguments() do
    names[#names + 1] = argument('key')
  end
  local entries = call('HMGET', PENDING, unpack(names))
  local tickets = ticket ~= '' and call('HMGET', TICKETS, unpack(names)) or {}
  for i, name in ipairs(names) do
    if not entries[i] and not tickets[i] and ticket ~= '' then
      local count = #issued
      issued[count + 1], issued[count + 2] = name, ticket
    end
    found[#found + 1] = entries[i] or tickets[i] or ticket
  end
  if #issued > 0 then
    add_tickets(issued)
  end
end
return { now, found }
