-- Runs before and after a client's commands on `aside` keys, in one transaction with them.
--
-- Before, it hides copies that cannot be trusted, and notes which keys exist. After, it drops each
-- value that may be stale, caps the lives of the others, and keeps the ledger's count of misses.
--
-- Returns a string with a letter for each key: a hit (h), a miss (m), stored (s), dropped (d) or
-- none of these (-). `read` returns nil instead if the client should wait.

-- 'read' is all that commands which only read need; others have 'after', and mostly 'before'.
-- 'ahead' runs by itself, and only says whether a store would be dropped.
local phase = argument('phase')
local epoch = argument('epoch')
-- The field of the ledger in which 'before' leaves its notes, and 'after' its receipt.
local notes_field = argument('notes_field')
local has_notes = argument('has_notes') == '1'
local waited = tonumber(argument('waited_ms'))
local ack_request = argument('ack_request')
-- For each key: whether its map is trusted, and whether a copy that is not must be dropped first.
local map_trusted, hides = argument('map_trusted'), argument('hides')

-- aside/effect.rs describes the first four. `life` is for a value that has none.
local function read_key_arguments(record)
  record.reads = argument('reads')
  record.write = argument('write')
  record.evicts = argument('evicts')
  record.answers = argument('answers')
  record.life = argument('life_ms')
  record.longest_life = argument('longest_life_ms')
end

local NO_DEADLINE = -1

-- A script that dies leaves these behind, so they expire like any record.
local function leave_notes(notes)
  call('HSET', LEDGER, notes_field, cmsgpack.pack({ now + 60000, notes }))
end

local function take_notes()
  local packed = call('HGET', LEDGER, notes_field)
  return packed and cmsgpack.unpack(packed)[2]
end

-- Reads nothing else first: on a Cluster the ledger may turn out to be on another node.
local function hide_untrusted()
  local in_this_epoch = epoch ~= '' and in_epoch(epoch)
  local trusted = {}
  for i, key in ipairs(keys) do
    trusted[i] = in_this_epoch and is_set(map_trusted, i)
    if is_set(hides, i) and not trusted[i] then
      drop(key)
    end
  end
  apply()
  return trusted
end

local function read_deadlines()
  local deadlines = {}
  for i, key in ipairs(keys) do
    deadlines[i] = call('PEXPIRETIME', key)
  end
  return deadlines
end

local function check_read()
  local trusted, deadlines, verdicts = hide_untrusted(), read_deadlines(), {}
  for i, deadline in ipairs(deadlines) do
    verdicts[i] = deadline == MISSING and 'm' or 'h'
  end
  verdicts = table.concat(verdicts)
  if not string.find(verdicts, 'm') then
    return verdicts
  end
  local records, missed = read_records(read_key_arguments), {}
  for i, record in ipairs(records) do
    record.cut_at = trusted[i] and record.cut_at or now
    if deadlines[i] == MISSING and record.reads ~= '0' then
      if trusted[i] and must_wait(record, waited) then
        return false
      end
      missed[#missed + 1] = record
    end
  end
  open_misses(missed)
  write_records(records)
  return verdicts
end

local function check_before()
  hide_untrusted()
  leave_notes(read_deadlines())
  return ''
end

-- Whether the value that was just stored may stay. Only a whole string can vote, since two lists
-- that start alike may still differ.
local function admits(record, may_vote)
  if holds('aside-doubt') and record.map.doubt_until > now and latest_deadline(record) < NEVER then
    return false
  elseif record.suspect_until <= now then
    return true
  elseif record.suspects == 0 then
    -- With no miss to answer, this may be a suspect whose own was taken by another SET.
    return record.open > 0
  end
  local value = may_vote and call('MGET', record.key)[1]
  if not value then
    return false
  end
  -- Among more equal values than there are suspects, one was read after the change.
  local digest = redis.sha1hex(value)
  if record.votes == 0 or record.digest ~= digest then
    record.votes, record.digest, record.suspects = 0, digest, math.min(record.suspects, record.open)
  end
  record.votes = record.votes + 1
  return record.votes > record.suspects
end

-- Whether a step that creates the key may be a later one, whose earlier steps the proxy removed.
local function follows_a_cut(record)
  local changed = latest_deadline(record) < NEVER
  local was_building = record.steps_until > now and (changed or record.cut_at <= now)
  -- After a change, a first step answers a miss. Any other adds to the value that was evicted.
  return holds('aside-steps') and (was_building or record.cut_until > now or changed and record.open == 0)
end

local function note_cut_step(record)
  -- Starts a new period in which steps are cut. If misses have waited and steps still come, those
  -- are not from a client that is filling the key, so misses wait again only in the next period.
  if record.cut_until <= now and record.steps_until <= now or now > record.steps_until + 4 * PAUSE then
    record.steps_until, record.cut_at = now + record.map.timeout, now
  end
  record.cut_until = now + PAUSE
end

-- `old` is the deadline before the commands, if that is known.
local function cap_life(record, old, deadline)
  local wanted = deadline == NO_DEADLINE and now + record.life or math.min(deadline, now + record.longest_life)
  if holds('aside-cap') then
    local is_renewal = old and old > 0 and record.write ~= 'replace'
    wanted = is_renewal and renewed_deadline(record, old, wanted) or math.min(wanted, latest_deadline(record))
  end
  if wanted ~= deadline then
    call('PEXPIREAT', record.key, wanted)
  end
end

-- Returns the verdict on a value that the commands have stored, and whether it answers a miss.
local function judge_store(record, created, may_store)
  local write = record.write
  local is_step = write == 'step' or write == 'script' and call('TYPE', record.key).ok ~= 'string'
  if is_step and created and follows_a_cut(record) then
    note_cut_step(record)
    return 'd', false
  end
  local stored = may_store and admits(record, not is_step)
  if is_step then
    record.steps_until = now + record.map.timeout
    record.cut_at = stored and latest_deadline(record) or now
  elseif stored and write == 'replace' then
    record.steps_until, record.cut_until = 0, 0
  end
  return stored and 's' or 'd', created or write == 'replace'
end

-- The DEL with which a fill starts is an eviction only to the other clients that have missed.
local function outdates_misses(record)
  return record.evicts == 'all' or record.evicts == 'others' and record.open > 1
end

-- Whether the next step after the client has removed the value is a first one. Not so if the client
-- has only evicted what a change had cut.
local function starts_afresh(record)
  return record.evicts ~= 'all' or latest_deadline(record) == NEVER
end

local function check_after()
  local old_deadlines = has_notes and take_notes() or {}
  -- The notes are lost if the commands flushed the database.
  local in_this_epoch = epoch ~= '' and in_epoch(epoch) and (not has_notes or #old_deadlines > 0)
  local records, guards, deadlines = read_records(read_key_arguments), read_guards(), read_deadlines()
  local verdicts, changed, missed, answered = {}, {}, {}, {}
  for i, record in ipairs(records) do
    local write, old = record.write, old_deadlines[i]
    local exists, was_missing = deadlines[i] ~= MISSING, old == MISSING
    local trusted = in_this_epoch and is_set(map_trusted, i)
    if outdates_misses(record) then
      suspect_open_misses(record, now)
    end
    record.cut_at = trusted and record.cut_at or now
    local verdict, answers = '-', false
    local stores = write ~= 'none' and write ~= 'life' and write ~= 'delete' and (write ~= 'add' or was_missing)
    if exists and stores then
      verdict, answers = judge_store(record, was_missing, trusted and intents_of(guards[i]) == '')
    elseif exists and write == 'life' and not trusted then
      verdict = 'd'
    elseif not exists and (write == 'delete' or write ~= 'none' and not was_missing) and starts_afresh(record) then
      record.steps_until, record.cut_until = 0, 0
    end
    if verdict == 'd' then
      drop(record.key)
    elseif write ~= 'none' and (write ~= 'add' or was_missing) then
      changed[#changed + 1] = record.key
      if exists then
        cap_life(record, old, deadlines[i])
      end
    end
    -- A script that finds nothing and leaves nothing has read the key.
    if was_missing and write == 'script' and not exists then
      record.reads = math.max(record.reads, 1)
    end
    if was_missing and tonumber(record.reads) > 0 then
      missed[#missed + 1] = record
      verdict = verdict == '-' and 'm' or verdict
    end
    if answers or record.answers == '1' then
      answered[#answered + 1] = record
    end
    verdicts[i] = verdict
  end
  open_misses(missed)
  for _, record in ipairs(answered) do
    record.filler_until = 0
    -- In doubt it may be the answer to an unrecorded miss, and must not take another's.
    close_misses(record, record.map.doubt_until > now and 0 or math.min(record.open, 1))
  end
  apply()
  if #changed > 0 then
    tell_local_caches(changed)
  end
  ask_for_acks(ack_request)
  write_records(records)
  leave_notes({})
  return table.concat(verdicts)
end

-- Whether any value stored now would be kept.
local function check_ahead()
  local in_this_epoch, guards = epoch ~= '' and in_epoch(epoch), read_guards()
  local verdicts = {}
  for i, record in ipairs(read_records(read_key_arguments)) do
    local settled = record.suspect_until <= now and admits(record, false) and intents_of(guards[i]) == ''
    local is_cut = record.write == 'step' and call('EXISTS', record.key) == 0 and follows_a_cut(record)
    local is_doomed = is_cut or record.open > 0 and outdates_misses(record)
    verdicts[i] = in_this_epoch and is_set(map_trusted, i) and settled and not is_doomed and 's' or 'd'
  end
  return table.concat(verdicts)
end

if phase == 'after' then
  return check_after()
elseif phase == 'ahead' then
  return check_ahead()
end
local verdicts = (phase == 'read' and check_read or check_before)()
-- On a Cluster, newer servers take the slot that a script used last for the transaction's.
call('EXISTS', keys[1])
return verdicts
