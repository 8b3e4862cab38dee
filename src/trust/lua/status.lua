-- Reads the trust record, and the patterns in the ownership record, which is the one key.

return { now_us, redis_identity(), call('HGETALL', TRUST), call('HKEYS', keys[1]) }
