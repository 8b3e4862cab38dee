-- Runs last in a transaction on `aside` keys, and drops them unless aside_check has judged them:
-- Redis may have forgotten that script. KEYS are the ledger and the keys.

local receipt = argument('notes_field')
local _, judged = pcall(redis.call, 'HDEL', KEYS[1], receipt)
if judged ~= 1 and holds('aside-fallback') then
  redis.call('UNLINK', unpack(KEYS, 2))
  redis.call('PUBLISH', CHANNEL, 'K' .. table.concat(KEYS, '\0', 2))
end
