-- Records that the keys' rows have changed. Another script drops the copies, after this one.

if not has_room(#keys, MAX_FOR_CHANGES) then
  local changed = {}
  for at = 4, 2 + 2 * #keys, 2 do
    changed[map_at(at)] = true
  end
  for map in pairs(changed) do
    change_every_key(map)
  end
  return write_records({})
end

local records = read_records(4, 2)
for _, record in ipairs(records) do
  note_change(record.changes, record.map.timeout)
  suspect_open_misses(record, now)
end
write_records(records)
