-- Renews the follower's leadership and edits the trust record. An empty value removes its field.
--
-- Returns the state of the leadership, and the time.

-- The letter to publish (see store/notice.rs), or ''.
local notice = argument('notice')
local state = hold_leadership(true)
if state ~= INTACT then
  return { state, now_us }
end

while has_arguments() do
  local field, value = argument('field'), argument('value')
  if value == '' then
    call('HDEL', TRUST, field)
  else
    call('HSET', TRUST, field, value)
  end
end
if notice == 'E' then
  start_epoch()
elseif notice ~= '' then
  call('PUBLISH', CHANNEL, notice)
end
return { state, now_us }
