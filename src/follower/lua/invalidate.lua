-- Drops the keys of changed rows, unless the change is the token holder's own, and ends
-- the watches on them.
--
-- Arguments, after the lease's: for each key, the token that its transaction carried, or ''.
-- Returns the state of the lease, and the time.

local state = hold_lease(false)
if state == INTACT then
  local guards = read_guards()
  for i, key in ipairs(keys) do
    local guard = guards[i]
    end_watch(ROW_MARK, key)
    if token_of(guard) ~= ARGV[7 + i] then
      drop(key, guard)
    elseif #guard > 30 then
      -- The writer has yet to finish, and needs its token for that.
      set_guard(key, 's' .. sub(guard, 2))
    else
      set_guard(key, NO_TOKEN)
    end
  end
  apply()
end
return { state, now_us }
