-- Goes after arguments.lua in nearly every script.
--
-- KEYS are the proxy's three hashes and then a batch of mapped keys.
--
-- A key's guard is one field of GUARDS, so a batch reads all its guards in one call:
--
--   holder (1)  token (16)  expiry (13)  then for each intent:  token (16)  expiry (13)
--
-- The token is the right to store. Its holder is a reader (r), a writer (w), a writer whose
-- commit the follower has seen (s), or nobody (-). Expiries are in Unix milliseconds.

local TRUST, GUARDS, ABSENT = KEYS[1], KEYS[2], KEYS[3]
local keys = { unpack(KEYS, 4) }
local call, sub = redis.call, string.sub

local NO_TOKEN = '-' .. string.rep('0', 29)
local TOKEN_LIFE_MS = 10000
-- ABSENT starts afresh when it is this full or this old, which bounds what absent rows can cost.
local MAX_ABSENT, ABSENT_LIFE_MS = 100000, 600000

local time = call('TIME')
local now_us = time[1] * 1000000 + time[2]
local now = math.floor(now_us / 1000)

-- `flags` is an argument with a digit for each key.
local function is_set(flags, i)
  return sub(flags, i, i) == '1'
end

local function expiry(life_ms)
  return string.format('%013d', now + life_ms)
end

local function token_of(guard)
  return guard and sub(guard, 2, 17)
end

-- The intents that have not expired, less those of `own`, and whether one of those was there.
local last_guard, last_own, last_others, last_found
local function intents_of(guard, own)
  -- The keys of a batch mostly have the same guard.
  if last_others and guard == last_guard and own == last_own then
    return last_others, last_found
  end
  local others, found = '', false
  for at = 31, guard and #guard or 0, 29 do
    if tonumber(sub(guard, at + 16, at + 28)) > now then
      if sub(guard, at, at + 15) == own then
        found = true
      else
        others = others .. sub(guard, at, at + 28)
      end
    end
  end
  last_guard, last_own, last_others, last_found = guard, own, others, found
  return others, found
end

-- Changes are gathered here, and `apply` makes each kind in one call.
local dropped, guards_set, guards_gone, absences = {}, {}, {}, {}

local function set_guard(key, guard)
  if guard == NO_TOKEN then
    guards_gone[#guards_gone + 1] = key
  else
    local count = #guards_set
    guards_set[count + 1], guards_set[count + 2] = key, guard
  end
end

-- Deletes the copy and the cached absence, clears the token, and tells the local caches.
local function drop(key, guard, own_intent)
  dropped[#dropped + 1] = key
  if guard then
    set_guard(key, NO_TOKEN .. intents_of(guard, own_intent))
  end
end

-- The argument `shapes` has one of these letters for each key. encoding.rs is the other side.
local SHAPE = { string = 's', hash = 'h', absence = 'a', no_copy = 'x' }

-- Reads one key's copy from the arguments. Returns its deadline, and its string or its fields.
local function next_copy(shape)
  if shape == SHAPE.no_copy then
    return
  end
  local deadline = argument('deadline')
  if shape == SHAPE.absence then
    return deadline
  elseif shape == SHAPE.string then
    return deadline, argument('string')
  end
  local count = tonumber(argument('field_count'))
  local fields = {}
  for i = 1, count do
    fields[2 * i - 1], fields[2 * i] = argument('field'), argument('field_value')
  end
  return deadline, fields
end

local function store(key, shape, deadline, value)
  if shape == SHAPE.string then
    call('SET', key, value, 'PXAT', deadline)
  elseif shape == SHAPE.hash then
    -- Someone who does not know the map may have put something else under this name.
    if holds('copy-has-ttl') then
      call('UNLINK', key)
    end
    call('HSET', key, unpack(value))
    call('PEXPIREAT', key, deadline)
  else
    local count = #absences
    absences[count + 1], absences[count + 2] = key, deadline
  end
end

-- The life that the key's copy has left, or false. Every copy expires, so a key that does not was
-- stored by a direct client or by a proxy that lacks the map, and is no copy.
local function life_of_copy(key)
  local life = call('PTTL', key)
  return (life >= 0 or life == -1 and not holds('copy-has-ttl')) and math.max(life, 0)
end

local function tell_local_caches(changed)
  call('PUBLISH', CHANNEL, 'K' .. table.concat(changed, '\0'))
end

-- Proxies of the first release do not listen here. They would take a request for a new epoch.
local NEWER_CHANNEL = CHANNEL .. ':format-2'

-- Call after the drops that the other proxies are to acknowledge. An empty request asks nobody.
local function ask_for_acks(request)
  if request ~= '' then
    call('PUBLISH', NEWER_CHANNEL, request)
  end
end

-- Returns how many copies it deleted.
local function apply()
  local deleted = 0
  if #dropped > 0 then
    deleted = call('UNLINK', unpack(dropped))
    call('HDEL', ABSENT, unpack(dropped))
    tell_local_caches(dropped)
  end
  if #guards_gone > 0 then
    call('HDEL', GUARDS, unpack(guards_gone))
  end
  if #guards_set > 0 then
    call('HSET', GUARDS, unpack(guards_set))
  end
  if #absences > 0 then
    if call('HLEN', ABSENT) >= MAX_ABSENT then
      call('UNLINK', ABSENT)
    end
    call('HSET', ABSENT, unpack(absences))
    call('PEXPIRE', ABSENT, ABSENT_LIFE_MS, 'NX')
  end
  return deleted
end

local function read_guards()
  return #keys > 0 and call('HMGET', GUARDS, unpack(keys)) or {}
end

-- The mark of a watched key is a field of GUARDS: the key behind NUL, which no mapped key holds.
-- A write-behind key has another, which only a queued write removes, since draining is no change.
local ROW_MARK, QUEUE_MARK = '\0', '\0\0'

local function end_watch(kind_of_mark, key)
  set_guard(kind_of_mark .. key, NO_TOKEN)
end

local function in_epoch(epoch)
  return call('HGET', TRUST, 'epoch') == epoch or not holds('epoch')
end

-- Differs after a restart, a restore or a promotion, any of which can bring old copies back.
-- On a Cluster, so can a slot that arrives.
local function redis_identity()
  if not holds('redis-identity') then
    return ''
  end
  local server, replication = call('INFO', 'server'), call('INFO', 'replication')
  return string.match(server, 'run_id:(%x+)')
    .. string.match(replication, 'role:(%a+)')
    .. string.match(replication, 'master_replid:(%x+)')
    .. (redis.slots and redis.slots() or '')
end
