-- Applies what some commands made of their keys, if the copies are as the commands assumed.
--
-- Arguments, after the ledger's: the epoch, and for each key:
--   what was assumed: the copy's SHA-1, '-' for no copy, or ''
--   the edit: set (s), set and keep the life (k), a new life (l), delete (d), or ''
--   the value, the life in ms, and any of these letters:
--     a  it answers a miss     m  it is a miss     e  it was asked to evict
-- Returns the copies as aside_get does, if one is not as assumed. Otherwise a string with 1 for
-- each key whose value was stored, and 0 for the others.

local trusted, records = in_epoch(ARGV[4]), read_records(5, 7)

for _, record in ipairs(records) do
  local assumed = ARGV[record.at]
  if trusted and assumed ~= '' then
    local copy = call('MGET', record.key)[1]
    if assumed ~= (copy and redis.sha1hex(copy) or '-') then
      return copies_reply(call('MGET', unpack(keys)))
    end
  end
end

local function admits(record, value)
  if holds('aside-doubt') and record.map.doubt_until > now and latest_deadline(record) < NEVER then
    return false
  elseif record.suspect_until <= now then
    return true
  elseif record.suspects == 0 then
    -- With no miss to answer, this may be a suspect whose own was taken by another SET.
    return record.open > 0
  end
  -- Among more equal values than there are suspects, one was read after the change.
  local digest = redis.sha1hex(value)
  if record.votes == 0 or record.digest ~= digest then
    record.votes, record.digest, record.suspects = 0, digest, math.min(record.suspects, record.open)
  end
  record.votes = record.votes + 1
  return record.votes > record.suspects
end

local guards, stores, verdicts, room = read_guards(), {}, {}, nil
for i, record in ipairs(records) do
  local key, edit, value, life, marks = record.key, unpack(ARGV, record.at + 1, record.at + 4)
  if string.find(marks, 'e') then
    suspect_open_misses(record, now)
  end
  local kept = edit == 'k' and call('PEXPIRETIME', key) or 0
  local deadline = math.min(kept > 0 and kept or now + life, holds('aside-cap') and latest_deadline(record) or NEVER)
  local sets = edit == 's' or edit == 'k'
  local stored = sets and trusted and intents_of(guards[i]) == '' and admits(record, value)
  verdicts[i] = stored and 1 or 0
  if stored then
    stores[#stores + 1] = { 'SET', key, value, 'PXAT', deadline }
  end
  if edit == 'l' and trusted then
    call('PEXPIREAT', key, renewed_deadline(record, call('PEXPIRETIME', key), life))
    tell_local_caches({ key })
  elseif edit ~= '' or not trusted then
    -- Also for a SET that is not stored, or the value that it replaces would go on showing.
    drop(key)
  end
  if string.find(marks, 'a') then
    record.filler_until = 0
    -- In doubt it may be the answer to an unrecorded miss, and must not take another's.
    close_misses(record, record.map.doubt_until > now and 0 or math.min(record.open, 1))
  elseif string.find(marks, 'm') then
    if room == nil then
      room = has_room(#keys, MAX_FOR_MISSES)
    end
    open_misses(record, 1, room or record.packed)
  end
end
apply()
write_records(records)
for _, command in ipairs(stores) do
  call(unpack(command))
end
return table.concat(verdicts)
