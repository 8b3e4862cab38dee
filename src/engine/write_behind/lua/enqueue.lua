-- Queues writes. The keys of a bundle are written together, and only if each is as `peek` found it.
--
-- A proxy far from Redis would lose every race for a hot key. So the loser of a race gets the turn
-- on its bundle's keys, and the others stand back until its next call. A proxy that has to stand
-- back gives up its own turns, so that two never wait for each other.
--
-- Returns a verdict for each key.

local QUEUED, CHANGED, FULL, STAND_BACK = 0, 1, 2, 3
local TURN_MS = 100

local me, max_backlog = argument('proxy'), argument('max_backlog')
-- For each key: its bundle, the stamp or ticket that `peek` found, and its new entry. The entry is
-- '' if the key was only read, and '-' if only its copy is to be dropped.
local bundles, stamps, new_entries = {}, {}, {}
for i = 1, #keys do
  bundles[i], stamps[i], new_entries[i] = argument('bundle'), argument('stamp'), argument('entry')
end

-- A turn is a field of TICKETS that starts with NUL, which no mapped key holds.
local function turn_field(key)
  return '\0' .. key
end

local turns = {}
if tonumber(turns_until or 0) > now then
  for i, key in ipairs(keys) do
    turns[i] = turn_field(key)
  end
  turns = call('HMGET', TICKETS, unpack(turns))
end

local entries, tickets = read_entries(), call('HMGET', TICKETS, unpack(keys))
local verdict_of, growth_of = {}, {}
for i = 1, #keys do
  local bundle, entry, turn = bundles[i], entries[i], turns[i]
  if turn and sub(turn, 1, 16) ~= me and tonumber(sub(turn, 17)) > now then
    verdict_of[bundle] = STAND_BACK
  elseif (entry and sub(entry, 1, 16) or tickets[i]) ~= stamps[i] and holds('behind-enqueue-cas') then
    verdict_of[bundle] = verdict_of[bundle] or CHANGED
  elseif not entry and #new_entries[i] > 1 then
    growth_of[bundle] = (growth_of[bundle] or 0) + 1
  end
end

local room = max_backlog - call('HLEN', PENDING)
local guards, verdicts, written, places, fresh = read_guards(), {}, {}, {}, {}
local more_in_format_2 = 0
clock = math.max(clock, now_us)
for i, key in ipairs(keys) do
  local bundle, entry = bundles[i], new_entries[i]
  if not verdict_of[bundle] then
    local growth = growth_of[bundle] or 0
    local fits = growth == 0 or growth <= room
    verdict_of[bundle], room = fits and QUEUED or FULL, fits and room - growth or room
  end
  verdicts[i] = verdict_of[bundle]
  if verdicts[i] == QUEUED and entry ~= '' then
    drop(key, guards[i])
    if entry ~= '-' then
      end_watch(QUEUE_MARK, key)
      local count = #written
      written[count + 1], written[count + 2] = key, entry
      more_in_format_2 = more_in_format_2 + count_format_2(entry) - count_format_2(entries[i])
      if not entries[i] then
        count, clock = #fresh, clock + 1
        fresh[count + 1], places[2 * count + 1], places[2 * count + 2] = key, clock, key
      end
    end
  end
end

apply()
if #fresh > 0 then
  call('ZADD', ORDER, unpack(places))
  call('HDEL', TICKETS, unpack(fresh))
end
if #written > 0 then
  call('HSET', STATE, 'clock', clock + 1)
  call('HSET', PENDING, unpack(written))
  if more_in_format_2 ~= 0 or not format then
    note_format(more_in_format_2)
  end
end

local taken, given_up = {}, {}
for i, key in ipairs(keys) do
  if verdicts[i] == CHANGED then
    local count = #taken
    taken[count + 1], taken[count + 2] = turn_field(key), me .. expiry(TURN_MS)
  elseif turns[i] and sub(turns[i], 1, 16) == me then
    given_up[#given_up + 1] = turn_field(key)
  end
end
if #given_up > 0 then
  call('HDEL', TICKETS, unpack(given_up))
end
if #taken > 0 then
  add_tickets(taken)
  call('HSET', STATE, 'turns_until', expiry(TURN_MS))
end
return verdicts
