-- Store publication records, if the publisher still owns the shard. ARGV: the publisher's id, the hash
-- (`lists` or `cold`), packed {cursors to set, counter increments, the date}, then triples of an id, its
-- record ('' to delete it) and its changelog tombstone.
local publisher_id, hash_name = ARGV[1], ARGV[2]
if redis.call('HGET', state_key, 'publisher') ~= publisher_id then return 0 end
local MAX_COMPACTED_BYTES = 100 * RECORD_BYTES

-- APPEND reserves up to twice a string's length. Rewriting a short history frees the spare capacity.
local function compact_history(key)
  local length = redis.call('STRLEN', key)
  if length > 0 and length <= MAX_COMPACTED_BYTES then redis.call('SET', key, redis.call('GET', key)) end
end

for index = 4, #ARGV, 3 do
  local id, record, tombstone = ARGV[index], ARGV[index + 1], ARGV[index + 2]
  local history_key = prefix .. 'history:' .. id
  if record ~= '' then
    redis.call('HSET', prefix .. hash_name, id, record)
    if hash_name == 'lists' then compact_history(history_key) end
  else
    redis.call('HDEL', prefix .. hash_name, id)
    -- An erased user's id leaves the changelog, and the tombstone tells its readers whom to drop.
    if hash_name == 'lists' and redis.call('EXISTS', history_key) + #select_aliased_users({ id }) == 0 then
      if redis.call('ZREM', prefix .. 'users', id) == 1 then append_to_changelog('users', { tombstone }) end
    end
  end
end

local cursors, increments, date = unpack(cmsgpack.unpack(ARGV[3]))
-- A cursor past the head was read before Redis lost writes. It would skip changes dated by a slower clock.
local head = tonumber(redis.call('HGET', state_key, 'users_changed') or 0)
if cursors.served and tonumber(cursors.served) > head then cursors.served = nil end
for name, value in pairs(cursors) do redis.call('HSET', state_key, name, value) end
increment_counters(increments)
if increments.judged then
  for _, name in ipairs({ 'judged', 'hits', 'popular_hits' }) do
    redis.call('HINCRBY', prefix .. 'days', date .. ' ' .. name, increments[name] or 0)
  end
end
return 1
