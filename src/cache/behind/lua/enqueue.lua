-- Queues writes. The keys of a group are written together, and only if each is as `peek` found it.
--
-- A proxy far from Redis would lose every race for a hot key. So the loser of a race takes the
-- turn, and the others stand back until its next call.
--
-- Arguments: the proxy's name and the backlog's limit. Then for each key its group, the stamp or
-- ticket that was seen, and the new entry: '' for none, or '-' only to drop the copy.
-- Returns a verdict for each key, or nil if it is another proxy's turn.

local QUEUED, CHANGED, FULL = 0, 1, 2
local TURN_MS = 50
local me = ARGV[3]

if turn and turn ~= me and tonumber(turn_until) > now then
  return false
end

local entries, tickets = read_entries(), call('HMGET', TICKETS, unpack(keys))
local verdict_of, growth_of, lost = {}, {}, false
for i = 1, #keys do
  local group, entry = ARGV[3 * i + 2], entries[i]
  if (entry and sub(entry, 1, 16) or tickets[i]) ~= ARGV[3 * i + 3] then
    verdict_of[group], lost = CHANGED, true
  elseif not entry and #ARGV[3 * i + 4] > 1 then
    growth_of[group] = (growth_of[group] or 0) + 1
  end
end

local room = ARGV[4] - call('HLEN', PENDING) - call('HLEN', REJECTED)
local guards, verdicts, written, places, fresh = read_guards(), {}, {}, {}, {}
clock = math.max(clock, now_us)
for i, key in ipairs(keys) do
  local group, entry = ARGV[3 * i + 2], ARGV[3 * i + 4]
  if not verdict_of[group] then
    local growth = growth_of[group] or 0
    local fits = growth == 0 or growth <= room
    verdict_of[group], room = fits and QUEUED or FULL, fits and room - growth or room
  end
  verdicts[i] = verdict_of[group]
  if verdicts[i] == QUEUED and entry ~= '' then
    drop(key, guards[i])
    if entry ~= '-' then
      local count = #written
      written[count + 1], written[count + 2] = key, entry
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
  call('HSET', STATE, 'format', FORMAT, 'clock', clock + 1)
  call('HSET', PENDING, unpack(written))
end
if lost then
  call('HSET', STATE, 'turn', me, 'turn_until', expiry(TURN_MS))
elseif turn then
  call('HDEL', STATE, 'turn', 'turn_until')
end
return verdicts
