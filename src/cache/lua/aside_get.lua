-- Reads copies and records the misses, or does neither while a client should wait for a key.
--
-- Arguments, after the ledger's: the epoch, the pause in ms, how long the client has waited, a life
-- to lengthen the copies' to or 0, and for each key how many misses its absence would be.
-- Returns nil to wait. Otherwise two values for each key: the copy or nil, and its life in ms.

local trusted, pause, waited = in_epoch(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
local life = tonumber(ARGV[7])

local copies, missed = trusted and call('MGET', unpack(keys)) or {}, 0
for i = 1, #keys do
  missed = missed + (copies[i] and 0 or 1)
end
if missed == 0 and life == 0 then
  return copies_reply(copies)
end

-- Misses that nobody answers would keep a key suspect for as long as it keeps changing. They
-- cannot be told from overlapping fillers, so a pause with no new miss lets those finish first.
local function write_off_idle_misses(record)
  if record.idle == 0 or now < record.idle_since + 2 * record.map.timeout then
    return true
  end
  if now < record.last_miss + pause then
    return record.suspects == 0
  end
  close_misses(record, record.idle)
  record.idle, record.votes, record.suspects = 0, 0, math.min(record.suspects, record.open)
  return true
end

local function must_wait(record)
  local pausing = not write_off_idle_misses(record)
  return pausing and waited < 3 * pause or record.filler_until > now and waited < pause
end

local records = read_records(8, 3)
for i, record in ipairs(records) do
  if trusted and not copies[i] and must_wait(record) then
    return false
  end
end
local room = missed > 0 and has_room(missed, MAX_FOR_MISSES)
for i, record in ipairs(records) do
  if not copies[i] then
    open_misses(record, tonumber(ARGV[record.at]), room or record.packed)
    -- Once a filler has kept others waiting in vain, nobody waits again before the next SET.
    if record.filler_until == 0 then
      record.filler_until = now + pause
    end
  elseif life > 0 then
    lengthen(record, life, NEVER)
  end
end
write_records(records)
return copies_reply(copies)
