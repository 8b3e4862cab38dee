-- Reads entries for the drainer, and the clock. Any write that they lack is later than that.
-- It seals the open part of each entry of format 2, so that later writes start another.

local seen_clock, new_stamp = argument('seen_clock'), argument('new_stamp')

fence_if_restored(seen_clock)
local entries, sealed, gone = read_entries(), {}, {}
for i, key in ipairs(keys) do
  local entry = entries[i]
  if not entry then
    gone[#gone + 1] = key
  elseif last_part(entry) == OPEN then
    entries[i] = new_stamp .. sub(entry, 17, 32) .. SEALED .. sub(entry, 34)
    local count = #sealed
    sealed[count + 1], sealed[count + 2] = key, entries[i]
  end
end
if #sealed > 0 then
  -- The clock moves, so that going back to before the seal shows.
  clock = math.max(clock + 1, now_us)
  call('HSET', STATE, 'clock', clock)
  call('HSET', PENDING, unpack(sealed))
end
-- An operator may have removed the entries.
if #gone > 0 then
  call('ZREM', ORDER, unpack(gone))
  note_format(0)
end
return { clock, entries }
