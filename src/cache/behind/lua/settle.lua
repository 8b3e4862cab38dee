-- Removes entries that Postgres has committed or rejected. One that has been written to since it
-- was taken stays, goes to the back of the queue, and gets a receipt for the part that is done.
--
-- Arguments: the clock when they were taken, a new stamp, and for one rejected entry a field and a
-- value for REJECTED, or else two ''. Then for each key its two stamps as taken, and a receipt.

local entries, done, kept, places = read_entries(), {}, {}, {}
for i, key in ipairs(keys) do
  local entry, taken = entries[i], ARGV[2 * i + 5]
  if entry and sub(entry, 1, 32) == taken then
    done[#done + 1] = key
  elseif entry and sub(entry, 17, 32) == sub(taken, 17) then
    local count = #kept
    kept[count + 1], kept[count + 2] = key, ARGV[4] .. sub(entry, 17) .. ARGV[2 * i + 6]
    places[count + 1], places[count + 2] = ARGV[3] + 1, key
  end
end
if ARGV[5] ~= '' then
  call('HSET', REJECTED, ARGV[5], ARGV[6])
  drop(keys[1], read_guards()[1])
  apply()
end
if #done > 0 then
  call('HDEL', PENDING, unpack(done))
  call('ZREM', ORDER, unpack(done))
end
if #kept > 0 then
  call('HSET', PENDING, unpack(kept))
  call('ZADD', ORDER, 'GT', unpack(places))
end
