-- Notes key patterns in the ownership record, which is the one key.
--
-- Arguments: the patterns.

for at = 3, #ARGV do
  call('HSETNX', keys[1], ARGV[at], now)
end
