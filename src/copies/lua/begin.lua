-- Before a commit: drops each key and adds the writer's intent. The writer gets the token only
-- if no other intent exists, since the order of overlapping commits is unknown here.
--
-- Returns the time.

local token = argument('token')
local intent = token .. expiry(argument('life_ms'))
local ack_request = argument('ack_request')
local alone = 'w' .. token .. expiry(TOKEN_LIFE_MS)

local guards = read_guards()
for i, key in ipairs(holds('intent') and keys or {}) do
  local others = intents_of(guards[i], token)
  drop(key)
  local gets_token = others == '' or not holds('overlap')
  set_guard(key, (gets_token and alone or NO_TOKEN) .. others .. intent)
end
apply()
ask_for_acks(ack_request)
return now
