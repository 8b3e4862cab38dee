-- Drops the keys of changed rows, unless the change is the token holder's own, and ends
-- the watches on them.
--
-- Returns the state of the leadership, and the time.

local state = hold_leadership(false)
if state == INTACT then
  local guards = read_guards()
  for i, key in ipairs(keys) do
    local guard = guards[i]
    end_watch(ROW_MARK, key)
    -- The token that the key's transaction carried, or '' for an SQL write.
    if token_of(guard) ~= argument('token') then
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
