#!lua flags=allow-oom
-- ARGV: a field of `state`, its expected value, and its new value. Returns whether it was set.
local field, expected, value = unpack(ARGV)
if (redis.call('HGET', state_key, field) or '') ~= expected then return 0 end
redis.call('HSET', state_key, field, value)
return 1
