-- ARGV: HSCAN or SSCAN, a key of the shard, a cursor and a page size. Returns the next cursor and the page.
return redis.call(ARGV[1], prefix .. ARGV[2], ARGV[3], 'COUNT', ARGV[4])
