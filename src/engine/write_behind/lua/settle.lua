-- Removes entries that Postgres has committed or rejected. One with writes that were not delivered
-- stays, moves back in the queue, and gets a receipt for what is done.
--
-- Returns 1 if a record had to be dropped.

local taken_at, new_stamp = argument('taken_at'), argument('new_stamp')
-- The record of the first key's rejected writes, or '' if the delivery was committed.
local rejection, max_records = argument('rejection'), argument('max_records')

-- So that one row which keeps failing leaves room for the records of others.
local RECORDS_PER_KEY = 100

-- Returns whether every record is still there.
local function keep_record(key, record, limit)
  local fields, id = {}, string.match(record, '^[^,]*,')
  for n = 1, RECORDS_PER_KEY do
    fields[n] = key .. ' ' .. n
  end
  local records, free = call('HMGET', REJECTED, unpack(fields)), nil
  for n = RECORDS_PER_KEY, 1, -1 do
    if not records[n] then
      free = fields[n]
    elseif sub(records[n], 1, #id) == id then
      return true
    end
  end
  if not free then
    call('HSET', REJECTED, fields[RECORDS_PER_KEY], record)
    return false
  elseif call('HLEN', REJECTED) >= limit then
    return false
  end
  call('HSET', REJECTED, free, record)
  return true
end

local entries, done, done_in_format_2, kept, places = read_entries(), {}, 0, {}, {}
for i, key in ipairs(keys) do
  -- The entry's two stamps when it was taken, and the place of a part that was left out, or ''.
  local taken, receipt, left_at = argument('stamps'), argument('receipt'), argument('left_at')
  local entry = entries[i]
  if entry and (sub(entry, 1, 32) == taken and left_at == '' or not holds('behind-settle-cas')) then
    done[#done + 1] = key
    done_in_format_2 = done_in_format_2 + count_format_2(entry)
  elseif entry and sub(entry, 17, 32) == sub(taken, 17) then
    local last, count = last_part(entry) == WAITING and OPEN or last_part(entry), #kept
    kept[count + 1] = key
    kept[count + 2] = new_stamp .. sub(entry, 17, 32) .. last .. sub(entry, 34) .. receipt
    places[count + 1], places[count + 2] = left_at ~= '' and left_at or taken_at + 1, key
  end
end
local dropped_record = false
if rejection ~= '' then
  dropped_record = not keep_record(keys[1], rejection, tonumber(max_records))
  drop(keys[1], read_guards()[1])
  apply()
end
if #done > 0 then
  call('HDEL', PENDING, unpack(done))
  call('ZREM', ORDER, unpack(done))
  note_format(-done_in_format_2)
end
if #kept > 0 then
  call('HSET', PENDING, unpack(kept))
  call('ZADD', ORDER, 'GT', unpack(places))
end
return dropped_record and 1 or 0
