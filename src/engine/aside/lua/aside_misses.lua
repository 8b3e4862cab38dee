-- Goes after ledger.lua in the scripts that record misses. `record.reads` is how many misses the
-- key's absence is.

-- Misses that nobody answers would keep a key suspect for as long as it keeps changing. They
-- cannot be told from overlapping fillers, so a pause with no new miss lets those finish first.
local function write_off_idle_misses(record)
  if record.idle == 0 or now < record.idle_since + 2 * record.map.timeout then
    return true
  end
  if now < record.last_miss + PAUSE then
    return record.suspects == 0
  end
  close_misses(record, record.idle)
  record.idle, record.votes, record.suspects = 0, 0, math.min(record.suspects, record.open)
  return true
end

-- Whether a client that has waited so many ms should ask again, instead of missing.
local function must_wait(record, waited)
  -- Fillers that overlap would also keep a value cut for good, so they get the same pause.
  local stays_cut = record.cut_until > now and now > record.steps_until + PAUSE
  local pausing = not write_off_idle_misses(record) or stays_cut
  return pausing and waited < 3 * PAUSE or record.filler_until > now and waited < PAUSE
end

local function open_misses(missed)
  local room = #missed > 0 and has_room(#missed, MAX_FOR_MISSES)
  for _, record in ipairs(missed) do
    if room or record.packed then
      record.open = record.open + record.reads
      record.open_until, record.last_miss = now + record.map.timeout, now
      if record.idle == 0 then
        record.idle, record.idle_since = record.open, now
      end
    else
      doubt(record.map, now)
    end
    -- Once a filler has kept others waiting in vain, nobody waits again before the next SET.
    if record.filler_until == 0 then
      record.filler_until = now + PAUSE
    end
  end
end
