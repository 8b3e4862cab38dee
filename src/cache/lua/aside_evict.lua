-- Records that a client is evicting the keys, and so holds that what was read until now is old.

local records = read_records(4, 2)
for _, record in ipairs(records) do
  suspect_open_misses(record, now)
end
write_records(records)
