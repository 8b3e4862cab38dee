-- Goes before each script of `aside` maps. It decides which SETs are stored; docs/internals/ledger.md
-- explains the rule and model/aside.pml checks it.
--
-- The batch starts with the ledger: a hash with a record for each map, and one for each key that
-- has open misses or recent changes. Times are in Unix milliseconds.
--
-- The script's own arguments follow the two below. Then each key has its map's pattern and
-- fill_timeout, and whatever else the script reads through `read_records`.

local LEDGER = table.remove(keys, 1)

-- How many ms ago this proxy answered a miss that it could not record, and first trusted a cache.
local unrecorded_ago = tonumber(argument('unrecorded_miss_ago'))
local first_trust_ago = tonumber(argument('first_trust_ago'))

-- Past these sizes, changes and then misses are noted for the whole map, not for the key.
local MAX_FOR_CHANGES, MAX_FOR_MISSES = 100000, 200000
local NEVER, MOMENT = 2 ^ 52, 250
-- How long a miss waits for another client's value.
local PAUSE = 200
-- What PEXPIRETIME says of a key that does not exist.
local MISSING = -2

local MAP_FIELDS = {
  'expires',
  'changes', -- The times of changes that count for every key.
  'serial', -- How many such changes there have been.
  'doubt_until', -- Until then a SET may come whose miss is not recorded.
  'redis', -- The run of Redis on which it was last purged.
  'fresh_at', -- When a follower took it that no application had used the map yet.
}
local KEY_FIELDS = {
  'expires',
  'changes',
  'serial', -- The map's, when the record was last brought up to date.
  'open', -- How many misses no SET has answered.
  'open_until',
  'last_miss',
  'idle', -- How many of those have been open ever since `idle_since`.
  'idle_since',
  'suspects', -- How many were open at the last change.
  'suspect_until',
  'votes', -- How many SETs in a row have carried the value with this `digest`.
  'digest',
  'filler_until', -- Until then, new misses wait for a SET.
  'steps_until', -- Until then a client may be building the value in steps, as with RPUSH.
  'cut_at', -- From then on it is the proxy's doing if that value is missing.
  'cut_until', -- Until then further steps of a value that was cut may come.
}

local function decode(fields, packed)
  local record, values = {}, packed and cmsgpack.unpack(packed) or { 0, {} }
  for i, field in ipairs(fields) do
    record[field] = values[i] or 0
  end
  return record
end

local function encode(fields, record)
  local values = {}
  for i, field in ipairs(fields) do
    values[i] = record[field]
  end
  return cmsgpack.pack(values)
end

-- Changes within a 32nd of the timeout merge into the later one, which bounds the list.
local function note_change(changes, timeout)
  while changes[1] and changes[1] + timeout <= now do
    table.remove(changes, 1)
  end
  local count = #changes
  local merges = count > 1 and now - changes[count - 1] < timeout / 32
  changes[merges and count or count + 1] = now
end

local function change_every_key(map)
  note_change(map.changes, map.timeout)
  map.serial = map.serial + 1
end

-- A miss at `since` went unrecorded, so for one timeout a SET may answer a miss that is not known.
local function doubt(map, since)
  map.doubt_until = math.max(map.doubt_until, since + map.timeout)
end

local maps = {}

-- A map with no record has lost it, and with it any miss and any change.
local function next_map()
  local field, timeout = '\0' .. argument('pattern'), argument('fill_timeout')
  local map = maps[field]
  if not map then
    local packed = call('HGET', LEDGER, field)
    map = decode(MAP_FIELDS, packed)
    maps[field], map.packed, map.expires, map.timeout = map, packed, NEVER, tonumber(timeout)
    -- If this proxy served the map before `fresh_at`, it was in use and its record was lost.
    local was_in_use = holds('aside-elder') and first_trust_ago and now - first_trust_ago < map.fresh_at
    if not packed or was_in_use and now < map.fresh_at + map.timeout then
      map.fresh_at = 0
      change_every_key(map)
      doubt(map, now)
    end
    if unrecorded_ago then
      doubt(map, now - unrecorded_ago)
    end
  end
  return map
end

local function close_misses(record, count)
  record.open = record.open - count
  record.idle = math.min(record.idle, record.open)
  if record.open == 0 then
    record.suspects, record.filler_until = 0, 0
  end
end

-- Whoever has missed by `at` may have read what is now out of date.
local function suspect_open_misses(record, at)
  if holds('aside-suspects') and record.open > 0 and record.open_until > at then
    record.suspects, record.votes, record.filler_until = record.open, 0, 0
    record.suspect_until = at + record.map.timeout
    record.open_until = record.suspect_until
  end
end

-- The record of each key. `read_arguments`, if given, adds the key's further arguments to it.
local function read_records(read_arguments)
  local records = call('HMGET', LEDGER, unpack(keys))
  for i, packed in ipairs(records) do
    local record, map = decode(KEY_FIELDS, packed), next_map()
    records[i], record.key, record.packed, record.map = record, keys[i], packed, map
    if read_arguments then
      read_arguments(record)
    end
    if record.serial ~= map.serial then
      record.serial = map.serial
      suspect_open_misses(record, map.changes[#map.changes] or now)
    end
    if record.open_until <= now then
      close_misses(record, record.open)
    end
  end
  return records
end

-- Deletes those that have expired among some records taken at random, and returns how many.
local function sweep(count)
  local sample, expired = call('HRANDFIELD', LEDGER, count, 'WITHVALUES'), {}
  for at = 1, #sample, 2 do
    if cmsgpack.unpack(sample[at + 1])[1] <= now then
      expired[#expired + 1] = sample[at]
    end
  end
  return #expired > 0 and call('HDEL', LEDGER, unpack(expired)) or 0
end

-- Looks at up to three records for each that is about to be added, so expired ones cannot pile up.
local function has_room(wanted, limit)
  local probe = math.min(3 * wanted, 64)
  if sweep(probe) > probe / 4 then
    sweep(math.min(3 * wanted, 7000))
  end
  return call('HLEN', LEDGER) + wanted <= limit
end

local function write_records(records)
  local set, gone = {}, {}
  local function write(field, fields, record)
    local packed = record.expires > now and encode(fields, record)
    if packed and packed ~= record.packed then
      set[#set + 1] = field
      set[#set + 1] = packed
    elseif record.packed and not packed then
      gone[#gone + 1] = field
    end
  end
  for _, record in ipairs(records) do
    local changed_until = (record.changes[#record.changes] or 0) + record.map.timeout
    local open_until = record.open > 0 and record.open_until or 0
    record.expires = math.max(changed_until, open_until, record.suspect_until, record.steps_until, record.cut_until)
    write(record.key, KEY_FIELDS, record)
  end
  for field, map in pairs(maps) do
    write(field, MAP_FIELDS, map)
  end
  if #gone > 0 then
    call('HDEL', LEDGER, unpack(gone))
  end
  if #set > 0 then
    call('HSET', LEDGER, unpack(set))
  end
end

-- A value that comes now may predate any change within the timeout, so the oldest one counts.
local function latest_deadline(record)
  local deadline, timeout = NEVER, record.map.timeout
  for _, changes in ipairs({ record.changes, record.map.changes }) do
    for _, at in ipairs(changes) do
      deadline = at + timeout > now and math.min(deadline, at + timeout) or deadline
    end
  end
  return deadline
end

-- The deadline that a new life gives a copy, whose own is `old`. In its last millisecond it has
-- outlived the change that capped it, and in doubt that change may have been forgotten.
local function renewed_deadline(record, old, wanted)
  local latest = latest_deadline(record)
  if old <= now or holds('aside-renewal-doubt') and record.map.doubt_until > now and latest < NEVER then
    latest = math.min(latest, old)
  end
  return math.min(wanted, latest)
end

-- The local caches are told only when the deadline enters another moment. So they keep a hot
-- key, and the deadline that they know is less than a moment early.
local function lengthen(record, life, greatest_gain)
  local old = call('PEXPIRETIME', record.key)
  local new = renewed_deadline(record, old, now + life)
  if old < new and new - old <= greatest_gain then
    call('PEXPIREAT', record.key, new)
    if math.floor(old / MOMENT) < math.floor(new / MOMENT) then
      tell_local_caches({ record.key })
    end
  end
end
