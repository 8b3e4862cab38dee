-- Records that a map has been purged: any of its rows may have changed unseen.
--
-- Arguments, after the ledger's: the map, and 1 if this proxy has never seen a cache in use.

local map, identity = map_at(4), redis_identity()
if map.redis == 0 and ARGV[6] == '1' then
  map.changes, map.doubt_until = {}, 0
else
  change_every_key(map)
  -- A restored or promoted Redis lacks the latest misses.
  if map.redis ~= identity then
    doubt(map, now)
  end
end
map.redis = identity
write_records({})
