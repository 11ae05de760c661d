#!lua flags=allow-oom
-- ARGV: the id of a consumer that has a backlog, and the milliseconds after which all such ids expire.
redis.call('SADD', prefix .. 'backlogs', ARGV[1])
redis.call('PEXPIRE', prefix .. 'backlogs', ARGV[2])
