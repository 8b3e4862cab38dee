-- Says that this proxy has some maps. The one key is the ownership record; fields.rs describes it.
--
-- Returns the fields that it left out because their claims have ended.

local OWNED, claims_channel = keys[1], argument('claims_channel')
-- Whether a scan has just found none of anyone else's keys under these maps.
local after_scan = argument('after_scan') == '1'

local ended, added = {}, 0
while has_arguments() do
  local field, signature = argument('field'), argument('signature')
  local end_mark = '<ended>' .. redis.sha1hex(field)
  if after_scan then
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
