-- Makes Redis invalidate the keys for clients that track them. It says nothing of its own accord
-- when a key with no copy is dropped.

for _, key in ipairs(keys) do
  if call('SET', key, '', 'NX') then
    call('DEL', key)
  else
    local deadline = call('PEXPIRETIME', key)
    call('PEXPIREAT', key, deadline > 0 and deadline or now)
  end
end
