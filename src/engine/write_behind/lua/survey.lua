-- Returns the time in microseconds, the clock, the oldest place in ORDER, how many keys are
-- pending, how many writes were rejected, and the eviction policy.

return {
  now_us,
  clock,
  tonumber(call('ZRANGE', ORDER, 0, 0, 'WITHSCORES')[2]) or false,
  call('HLEN', PENDING),
  call('HLEN', REJECTED),
  string.match(call('INFO', 'memory'), 'maxmemory_policy:([%w-]+)') or '',
}
