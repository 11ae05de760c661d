-- Reading and writing a user's field of the hash `aliases`, and the queue `alias_tasks`. aliases.py describes
-- the record, and alias_tasks.py the queue.
local aliases_key, alias_tasks_key = prefix .. 'aliases', prefix .. 'alias_tasks'
local MAX_MERGES_PER_VISITOR, MAX_VISITORS_PER_USER = 16, 1000
local has_new_alias_tasks = false

local function decode_aliases(packed)
  local merges, visitors, erased_merges, user_count_offset, limit_ms, is_unannounced = unpack(cmsgpack.unpack(packed))
  return {
    merges = merges,
    visitors = visitors,
    erased_merges = erased_merges,
    user_count_offset = user_count_offset,
    limit_ms = limit_ms,
    is_unannounced = is_unannounced,
  }
end

-- Return the record of `user`, or nil.
local function read_aliases(user)
  local packed = redis.call('HGET', aliases_key, user)
  return packed and decode_aliases(packed) or nil
end

local function create_aliases()
  return { merges = {}, visitors = {}, erased_merges = {}, user_count_offset = 0, limit_ms = 0, is_unannounced = false }
end

-- Store `record`, or delete it once it names nobody. The user then enters the changelog, which an erased
-- user's id leaves only while they have no record.
local function write_aliases(user, record)
  if #record.merges + #record.visitors + #record.erased_merges > 0 or record.is_unannounced then
    local fields = {
      record.merges, record.visitors, record.erased_merges,
      record.user_count_offset, record.limit_ms, record.is_unannounced,
    }
    redis.call('HSET', aliases_key, user, cmsgpack.pack(fields))
  elseif redis.call('HDEL', aliases_key, user) == 1 then
    increment_counters({ users = -record.user_count_offset })
    append_to_changelog('users', { user })
  end
end

local function enqueue_alias_task(user)
  redis.call('ZADD', alias_tasks_key, string.format('%d', -get_epoch_microseconds()), user)
  has_new_alias_tasks = true
end

-- Add `visitor`, whose latest merge is at `time_ms`, to the visitors of `user`, unless they are at their limit.
local function add_visitor(user, visitor, time_ms)
  local record = read_aliases(user) or create_aliases()
  local index = 1
  while record.visitors[index] and record.visitors[index][2] ~= visitor do index = index + 1 end
  local entry = record.visitors[index]
  if index > MAX_VISITORS_PER_USER or (entry and entry[1] >= time_ms) then return end
  record.visitors[index] = { time_ms, visitor }
  write_aliases(user, record)
  if not entry then enqueue_alias_task(user) end
end

-- Append `users`, who have new events, to the changelog. Queue a task for each whose events others depend on.
local function record_new_events(users)
  if redis.call('EXISTS', aliases_key) == 1 then
    for index, packed in ipairs(call_chunked('HMGET', aliases_key, users)) do
      local record = packed and decode_aliases(packed)
      if record and (#record.merges > 0 or record.user_count_offset ~= 0) then enqueue_alias_task(users[index]) end
    end
  end
  append_to_changelog('users', users)
end
