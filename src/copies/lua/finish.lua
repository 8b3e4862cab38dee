-- After a transaction: removes the writer's intents. Stores each row if the token is still the
-- writer's, and otherwise drops the key.
--
-- Returns how many intents had been lost, then the position of each copy that it refused.

local token = argument('token')
-- The epoch in which the writer began.
local epoch = argument('epoch')
-- Whether the follower will look for the writer's token in each key's guard.
local followed = argument('followed')
local shapes = argument('shapes')

local trusted, guards = in_epoch(epoch), read_guards()
local reply = { 0 }
for i, key in ipairs(keys) do
  local guard, shape = guards[i], sub(shapes, i, i)
  local deadline, value = next_copy(shape)
  local has_copy = shape ~= SHAPE.no_copy
  local holds_token = token_of(guard) == token or not holds('writer-cas')
  local others, had_intent = intents_of(guard, token)
  if not had_intent then
    reply[1] = reply[1] + 1
  end
  if has_copy and trusted and holds_token then
    store(key, shape, deadline, value)
    local awaited = is_set(followed, i) and sub(guard, 1, 1) == 'w'
    set_guard(key, (awaited and sub(guard, 1, 30) or NO_TOKEN) .. others)
  else
    drop(key, guard, token)
    reply[#reply + 1] = has_copy and i or nil
  end
end
apply()
return reply
