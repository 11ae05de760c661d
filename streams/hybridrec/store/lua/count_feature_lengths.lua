-- ARGV: pairs of a vector length and a count to add. Returns the commonest length; of a tie, the greatest.
local key = prefix .. 'feature_lengths'
local RESTORED_COUNT = 1000 -- assumed for the length in a store that has no counts, as after a restore
local stored_length = redis.call('HGET', state_key, 'feature_length')
if stored_length and redis.call('EXISTS', key) == 0 then redis.call('HSET', key, stored_length, RESTORED_COUNT) end
for index = 1, #ARGV, 2 do redis.call('HINCRBY', key, ARGV[index], ARGV[index + 1]) end

local counts, best_length, best_count = redis.call('HGETALL', key), 0, 0
for index = 1, #counts, 2 do
  local length, count = tonumber(counts[index]), tonumber(counts[index + 1])
  if count > best_count or (count == best_count and length > best_length) then
    best_length, best_count = length, count
  end
end
redis.call('HSET', state_key, 'feature_length', best_length)
return best_length
