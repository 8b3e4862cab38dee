-- Lengthens the lives of copies that GETEX has read from a proxy's memory.

local function read_key_arguments(record)
  record.life = argument('life_ms')
end

if in_epoch(argument('epoch')) then
  local records = read_records(read_key_arguments)
  for _, record in ipairs(records) do
    -- A copy that would gain more has been given a shorter life since the GETEX.
    lengthen(record, record.life, 2 * MOMENT)
  end
  write_records(records)
end
