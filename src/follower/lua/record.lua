-- Renews the follower's lease and edits the trust record.
--
-- Arguments, after the lease's: what to announce (E for a new epoch, another letter, or ''), then
-- fields and their values. An empty value removes the field.
-- Returns the state of the lease, and the time.

local state, notice = hold_lease(true), ARGV[8]
if state ~= INTACT then
  return { state, now_us }
end

for at = 9, #ARGV, 2 do
  if ARGV[at + 1] == '' then
    call('HDEL', TRUST, ARGV[at])
  else
    call('HSET', TRUST, ARGV[at], ARGV[at + 1])
  end
end
if notice == 'E' then
  start_epoch()
elseif notice ~= '' then
  call('PUBLISH', CHANNEL, notice)
end
return { state, now_us }
