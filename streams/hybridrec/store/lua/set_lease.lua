#!lua flags=allow-oom
-- Acquire or renew the trainer's lease. ARGV: a token, and the duration in milliseconds (0 releases it).
-- Returns 0 if another token holds the lease.
local key, token, duration_ms = prefix .. 'trainer', ARGV[1], ARGV[2]
local holder = redis.call('GET', key)
if holder and holder ~= token then return 0 end
if duration_ms == '0' then return redis.call('DEL', key) end
redis.call('SET', key, token, 'PX', duration_ms)
return 1
