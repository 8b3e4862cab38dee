-- Reads the marks of watched keys.
--
-- Returns each key's mark, or nil.

-- A mark is shaped like a guard, so that `sweep` removes it after this long.
local MARK_LIFE_MS = 300000

-- The mark for keys that have none, or '' only to read.
local new_mark = argument('new_mark')
local write_behind = argument('write_behind')

local fields, marks = {}, {}
for i, key in ipairs(keys) do
  fields[i] = (is_set(write_behind, i) and QUEUE_MARK or ROW_MARK) .. key
end
for i, guard in ipairs(call('HMGET', GUARDS, unpack(fields))) do
  marks[i] = token_of(guard)
  if new_mark ~= '' then
    marks[i] = marks[i] or new_mark
    set_guard(fields[i], 'r' .. marks[i] .. expiry(MARK_LIFE_MS))
  end
end
apply()
return marks
