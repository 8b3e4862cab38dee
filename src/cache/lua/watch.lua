-- Reads the marks of watched keys.
--
-- Argument: a token to mark the keys that have no mark, or '' only to read.
-- Returns each key's mark, or nil.

-- A mark is shaped like a guard, so that `sweep` removes it after this long.
local MARK_LIFE_MS = 300000

local fields, marks = watch_fields(), {}
for i, guard in ipairs(call('HMGET', GUARDS, unpack(fields))) do
  marks[i] = token_of(guard)
  if ARGV[3] ~= '' then
    marks[i] = marks[i] or ARGV[3]
    set_guard(fields[i], 'r' .. marks[i] .. expiry(MARK_LIFE_MS))
  end
end
apply()
return marks
