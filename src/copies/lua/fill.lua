-- Stores what readers loaded, for each key whose token is still the reader's.
--
-- Arguments: the epoch, the keys' tokens end to end, and the copies. No copy gives a token back.
-- Returns the position of each key that it did not store.

local trusted, guards = in_epoch(ARGV[3]), read_guards()
local tokens, shapes, at, refused = ARGV[4], ARGV[5], 6, {}
for i = 1, #keys do
  local key, shape = keys[i], byte(shapes, i)
  local holds_token = token_of(guards[i]) == sub(tokens, 16 * i - 15, 16 * i)
    or not holds('reader-cas') and intents_of(guards[i]) == ''
  if holds_token then
    set_guard(key, NO_TOKEN)
  end
  if holds_token and trusted and shape ~= NO_COPY then
    store(key, shape, at)
  else
    refused[#refused + 1] = i
  end
  at = copy_end(shape, at)
end
apply()
return refused
