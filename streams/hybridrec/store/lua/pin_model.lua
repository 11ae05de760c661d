#!lua flags=allow-oom
-- ARGV: the model version to serve until it is released. Returns 0 if its snapshot is not stored.
if redis.call('HEXISTS', prefix .. 'snapshots', ARGV[1]) == 0 then return 0 end
redis.call('HSET', state_key, 'pinned', ARGV[1])
return 1
