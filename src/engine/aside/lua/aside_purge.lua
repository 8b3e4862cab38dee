-- Records that a map has been purged: any of its rows may have changed unseen.

local never_used = argument('never_used') == '1'
local map, identity = next_map(), redis_identity()
if map.redis == 0 and never_used then
  map.changes, map.doubt_until, map.fresh_at = {}, 0, now
else
  change_every_key(map)
  -- A restored or promoted Redis lacks the latest misses.
  if map.redis ~= identity then
    doubt(map, now)
  end
end
map.redis = identity
write_records({})
