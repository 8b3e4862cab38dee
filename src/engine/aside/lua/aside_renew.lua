-- Lengthens the lives of copies that GETEX has read from a proxy's memory.

if in_epoch(next_argument()) then
  local records = read_records({ 'life' })
  for _, record in ipairs(records) do
    -- A copy that would gain more has been given a shorter life since the GETEX.
    lengthen(record, record.life, 2 * MOMENT)
  end
  write_records(records)
end
