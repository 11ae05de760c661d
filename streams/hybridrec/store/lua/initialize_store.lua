-- ARGV: a format and a shard count, which are stored if the store is empty.
-- Returns the stored format, shard count and epoch.
if not redis.call('HGET', state_key, 'format') then
  local epoch = string.format('%d', get_epoch_microseconds())
  redis.call('HSET', state_key, 'format', ARGV[1], 'shards', ARGV[2], 'born', epoch)
end
return redis.call('HMGET', state_key, 'format', 'shards', 'born')
