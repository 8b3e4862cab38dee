-- After a transaction: removes the writer's intents. Stores each row if the token is still the
-- writer's, and otherwise drops the key.
--
-- Arguments: the writer's token, the epoch in which it began, a digit for each key (1 if the
-- follower will look for its token), then the copies.
-- Returns how many intents had been lost, then the position of each copy that it refused.

local token, followed, shapes = ARGV[3], ARGV[5], ARGV[6]
local trusted, guards = in_epoch(ARGV[4]), read_guards()
local reply, at = { 0 }, 7
for i, key in ipairs(keys) do
  local guard, shape = guards[i], byte(shapes, i)
  local has_copy = shape ~= NO_COPY
  local holds_token = token_of(guard) == token or not holds('writer-cas')
  local others, had_intent = intents_of(guard, token)
  if not had_intent then
    reply[1] = reply[1] + 1
  end
  if has_copy and trusted and holds_token then
    store(key, shape, at)
    local awaited = sub(followed, i, i) == '1' and sub(guard, 1, 1) == 'w'
    set_guard(key, (awaited and sub(guard, 1, 30) or NO_TOKEN) .. others)
  else
    drop(key, guard, token)
    reply[#reply + 1] = has_copy and i or nil
  end
  at = copy_end(shape, at)
end
apply()
return reply
