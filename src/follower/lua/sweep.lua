-- Removes guards that have expired, which only a crash leaves behind.
--
-- Returns the next HSCAN cursor.

local cursor, found = unpack(call('HSCAN', GUARDS, argument('cursor'), 'COUNT', 500))
for at = 1, math.min(#found, 4000), 2 do
  local guard = found[at + 1]
  if tonumber(sub(guard, 18, 30)) <= now and intents_of(guard) == '' then
    set_guard(found[at], NO_TOKEN)
  end
end
apply()
return cursor
