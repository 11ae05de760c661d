#!lua flags=allow-oom
-- ARGV: the key of a snapshot's upload, the next chunk, and the seconds after which the upload expires.
redis.call('RPUSH', prefix .. ARGV[1], ARGV[2])
redis.call('EXPIRE', prefix .. ARGV[1], ARGV[3])
