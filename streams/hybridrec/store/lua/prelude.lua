-- Prepended to every script. KEYS[1] is the prefix of one shard's keys, and KEYS[2] the migration guard that
-- connection.py describes. At `maxmemory` a script fails at its first write, unless it has the flag allow-oom.
local prefix = KEYS[1]
local state_key = prefix .. 'state'
local RECORD_BYTES = 20 -- records.py has the layout
local MAX_SALE_CODE = 1 -- event-type codes up to this one add to an item's sales
local MAX_CALL_ARGUMENTS = 4000 -- unpack fails at 8,000 values

-- Run `command` on `key` with any number of `arguments`. Returns the array replies, concatenated.
local function call_chunked(command, key, arguments)
  local replies = {}
  for first = 1, #arguments, MAX_CALL_ARGUMENTS do
    local last = math.min(first + MAX_CALL_ARGUMENTS - 1, #arguments)
    local reply = redis.call(command, key, unpack(arguments, first, last))
    if type(reply) == 'table' then
      for index = 1, #reply do replies[first + index - 1] = reply[index] end
    end
  end
  return replies
end

local function get_epoch_microseconds()
  local time = redis.call('TIME')
  return time[1] * 1000000 + time[2]
end

-- Move `members` to the end of `changelog` (`users`, `enrolled` or `catalogue`). Sequence numbers are unique and
-- follow the clock, so a reader's cursor stays valid when Redis loses its last writes.
local function append_to_changelog(changelog, members)
  if #members == 0 then return end
  local head_field = changelog .. '_changed'
  local head = math.max(get_epoch_microseconds(), tonumber(redis.call('HGET', state_key, head_field) or 0))
  local scores_and_members = {}
  for index, member in ipairs(members) do
    scores_and_members[2 * index - 1] = string.format('%d', head + index)
    scores_and_members[2 * index] = member
  end
  call_chunked('ZADD', prefix .. changelog, scores_and_members)
  redis.call('HSET', state_key, head_field, scores_and_members[#scores_and_members - 1])
end

-- Add `increments`, a map of name to number, to the shard's counters.
local function increment_counters(increments)
  for name, increment in pairs(increments) do
    if increment ~= 0 then redis.call('HINCRBY', state_key, name, increment) end
  end
end

-- The first step of every script that writes a batch. ARGV[1] is a packed list of {partition, expected
-- checkpoint, next checkpoint}, and ARGV[2] packed counter increments. Returns false, having written
-- nothing, if a checkpoint is not the expected one.
local function advance_checkpoints()
  local fields_and_values = {}
  for index, transition in ipairs(cmsgpack.unpack(ARGV[1])) do
    local field, expected, next_checkpoint = unpack(transition)
    if (redis.call('HGET', prefix .. 'positions', field) or '') ~= expected then return false end
    fields_and_values[2 * index - 1] = field
    fields_and_values[2 * index] = next_checkpoint
  end
  call_chunked('HSET', prefix .. 'positions', fields_and_values)
  increment_counters(cmsgpack.unpack(ARGV[2]))
  return true
end

-- Append `item_ids` to the shard's log of item ids.
local function register_item_ids(item_ids)
  if #item_ids == 0 then return end
  local entry_id = redis.call('XADD', prefix .. 'names', '*', 'ids', cmsgpack.pack(item_ids))
  redis.call('HSET', state_key, 'named', entry_id)
end

-- Append `item_ids`, which may repeat, to the catalogue's changelog, and register those that are new to it.
-- Returns how many distinct ids there were.
local function record_item_changes(item_ids)
  local distinct_ids, new_ids, is_listed = {}, {}, {}
  for _, item_id in ipairs(item_ids) do
    if not is_listed[item_id] then
      is_listed[item_id] = true
      distinct_ids[#distinct_ids + 1] = item_id
      if not redis.call('ZSCORE', prefix .. 'catalogue', item_id) then new_ids[#new_ids + 1] = item_id end
    end
  end
  register_item_ids(new_ids)
  append_to_changelog('catalogue', distinct_ids)
  return #distinct_ids
end

-- Return the time, in epoch milliseconds, of the record that starts at byte `start` of `records`.
local function get_record_time(records, start)
  return math.floor(struct.unpack('>I6', records, start + 12) / 64)
end

-- Return those of `users` who have a record in the hash `aliases`.
local function select_aliased_users(users)
  local aliased_users = {}
  if redis.call('EXISTS', prefix .. 'aliases') == 1 then
    for _, user in ipairs(users) do
      if redis.call('HEXISTS', prefix .. 'aliases', user) == 1 then aliased_users[#aliased_users + 1] = user end
    end
  end
  return aliased_users
end

