-- Gives each copy a new life. A life of 0 drops the key.
--
-- Returns how many copies it deleted.

local ack_request = argument('ack_request')

local guards, retimed = read_guards(), {}
for i, key in ipairs(keys) do
  local life_ms = argument('life_ms')
  if life_ms == '0' then
    drop(key, guards[i])
  elseif life_of_copy(key) and call('PEXPIRE', key, life_ms) == 1 then
    retimed[#retimed + 1] = key
  end
end
if #retimed > 0 then
  tell_local_caches(retimed)
end
local deleted = apply()
ask_for_acks(ack_request)
return deleted
