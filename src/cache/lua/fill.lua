-- Stores what readers loaded, for each key whose token is still the reader's.
--
-- Arguments: the epoch, then for each key its token and a copy. No copy gives the token back.
-- Returns 1 for each key that it stored, and 0 for the others.

local trusted, guards = in_epoch(ARGV[3]), read_guards()
local stored, at = {}, 4
for i, key in ipairs(keys) do
  local holds_token = token_of(guards[i]) == ARGV[at]
  stored[i] = 0
  if holds_token then
    set_guard(key, NO_TOKEN)
    if trusted and ARGV[at + 1] ~= 'x' then
      store(key, at + 1)
      stored[i] = 1
    end
  end
  at = copy_end(at + 1)
end
apply()
return stored
