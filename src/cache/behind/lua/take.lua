-- Reads entries for the drainer, and the clock. Any write that they lack is later than that.

local entries = read_entries()
for i, key in ipairs(keys) do
  -- An operator may have removed the entry.
  if not entries[i] then
    call('ZREM', ORDER, key)
  end
end
return { clock, entries }
