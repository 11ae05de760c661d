#!lua flags=allow-oom
-- ARGV: a command, a key of the shard, and the command's other arguments. Returns its reply.
return redis.call(ARGV[1], prefix .. ARGV[2], unpack(ARGV, 3))
