-- Lengthens the lives of copies that GETEX has read from a proxy's memory.
--
-- Arguments, after the ledger's: the epoch, and for each key a life in ms.

if in_epoch(ARGV[4]) then
  local records = read_records(5, 3)
  for _, record in ipairs(records) do
    -- A copy that would gain more has been given a shorter life since the GETEX.
    lengthen(record, ARGV[record.at], 2 * MOMENT)
  end
  write_records(records)
end
