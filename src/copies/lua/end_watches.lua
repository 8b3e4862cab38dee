-- Before a commit: removes the keys' marks, so that whoever watches them fails at EXEC.

for _, key in ipairs(keys) do
  end_watch(ROW_MARK, key)
end
apply()
