-- Records that a client is evicting the keys, and so holds that what was read until now is old.

local records = read_records()
for _, record in ipairs(records) do
  suspect_open_misses(record, now)
  record.cut_at = now
end
write_records(records)
