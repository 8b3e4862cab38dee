-- Says that this proxy has some maps. The one key is the ownership record; fields.rs describes it.
--
-- Arguments: the channel for new claims, 1 if a census has just found the keys free, and then each
-- claim's field and signature.
-- Returns the fields that it left out because their claims have ended.

local OWNED, claims_channel, after_census = keys[1], ARGV[3], ARGV[4] == '1'

local ended, added = {}, 0
for at = 5, #ARGV, 2 do
  local field, signature = ARGV[at], ARGV[at + 1]
  local end_mark = '<ended>' .. redis.sha1hex(field)
  if after_census then
    call('HDEL', OWNED, end_mark, '<ended>' .. redis.sha1hex(signature))
  end
  if holds('claim-stays-ended') and call('HEXISTS', OWNED, end_mark) == 1 then
    ended[#ended + 1] = field
  else
    added = added + call('HSET', OWNED, field, now, signature, now)
  end
end
if added > 0 then
  call('PUBLISH', CHANNEL, 'L')
  -- The proxy's user may be confined to the other channel.
  redis.pcall('PUBLISH', claims_channel, '')
end
return ended
