-- Answers DBSIZE and RANDOMKEY as if the proxy's own keys were not there.
--
-- `keys` are the proxy's keys other than the three hashes. All its keys start with `prefix`.
-- Returns how many keys are its own, how many are not, and a random one of those.

local own, prefix = call('EXISTS', unpack(KEYS)), argument('prefix')
local others = call('DBSIZE') - own
for _ = 1, others > 0 and 200 or 0 do
  local key = call('RANDOMKEY')
  if key and sub(key, 1, #prefix) ~= prefix then
    return { own, others, key }
  end
end
return { own, others, false }
