-- Records that the keys' rows have changed. Another script drops the copies, after this one.

if not has_room(#keys, MAX_FOR_CHANGES) then
  local changed = {}
  for _ = 1, #keys do
    changed[next_map()] = true
  end
  for map in pairs(changed) do
    change_every_key(map)
  end
  return write_records({})
end

local records = read_records()
for _, record in ipairs(records) do
  note_change(record.changes, record.map.timeout)
  suspect_open_misses(record, now)
end
write_records(records)
