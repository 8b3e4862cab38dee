-- Stores what readers loaded, for each key whose token is still the reader's. A key
-- that comes with no copy gives its token back.
--
-- Returns the position of each key that it did not store.

local trusted, guards = in_epoch(argument('epoch')), read_guards()
-- The keys' tokens, end to end.
local tokens = argument('tokens')
local shapes = argument('shapes')
local refused = {}
for i = 1, #keys do
  local key, shape = keys[i], sub(shapes, i, i)
  local deadline, value = next_copy(shape)
  local holds_token = token_of(guards[i]) == sub(tokens, 16 * i - 15, 16 * i)
    or not holds('reader-cas') and intents_of(guards[i]) == ''
  if holds_token then
    set_guard(key, NO_TOKEN)
  end
  if holds_token and trusted and shape ~= SHAPE.no_copy then
    store(key, shape, deadline, value)
  else
    refused[#refused + 1] = i
  end
end
apply()
return refused
