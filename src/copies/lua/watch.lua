-- Reads the marks of watched keys.
--
-- Arguments: a token to mark the keys that have no mark, or '' only to read; and a digit for each
-- key, 1 if it is write-behind.
-- Returns each key's mark, or nil.

-- A mark is shaped like a guard, so that `sweep` removes it after this long.
local MARK_LIFE_MS = 300000

local fields, marks = {}, {}
for i, key in ipairs(keys) do
  fields[i] = (sub(ARGV[4], i, i) == '1' and QUEUE_MARK or ROW_MARK) .. key
end
for i, guard in ipairs(call('HMGET', GUARDS, unpack(fields))) do
  marks[i] = token_of(guard)
  if ARGV[3] ~= '' then
    marks[i] = marks[i] or ARGV[3]
    set_guard(fields[i], 'r' .. marks[i] .. expiry(MARK_LIFE_MS))
  end
end
apply()
return marks
