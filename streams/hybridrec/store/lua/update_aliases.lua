#!lua flags=allow-oom
-- ARGV[1]: a packed list of {operation, user, arguments...}. Each is idempotent. alias_tasks.py plans them.
--#include erasure
local operations = { add_visitor = add_visitor }

-- Erase a visitor with the cutoff and the limit of the user that they are merged into.
function operations.erase(user, user_hash, cutoff_ms, limit_ms)
  erase_user({ user, user_hash, 0, cutoff_ms, cutoff_ms, limit_ms, limit_ms }, true)
end

-- Count the user in the counter `users` only if they are not merged and have events, their visitors' included.
-- Move them to the end of the changelog unless they are there since `changed_us`.
function operations.refresh(user, is_merged, has_visitor_events, changed_us)
  local record, sequence_number = read_aliases(user), redis.call('ZSCORE', prefix .. 'users', user)
  local is_stale = (record or sequence_number) and tonumber(sequence_number or 0) < changed_us
  local has_history = redis.call('EXISTS', prefix .. 'history:' .. user) == 1
  local is_counted = not is_merged and (has_history or has_visitor_events)
  local offset = (is_counted and 1 or 0) - (has_history and 1 or 0)
  if record and offset ~= record.user_count_offset then
    increment_counters({ users = offset - record.user_count_offset })
    record.user_count_offset = offset
    write_aliases(user, record)
    is_stale = true
  end
  if is_stale then append_to_changelog('users', { user }) end
end

-- Remove from the record's list `list_name` the entries that name `other_user`, up to `until_ms`.
function operations.unlink(user, list_name, other_user, until_ms)
  local record, retained = read_aliases(user), {}
  if not record then return end
  for _, entry in ipairs(record[list_name]) do
    if entry[2] ~= other_user or entry[1] > until_ms then retained[#retained + 1] = entry end
  end
  record[list_name] = retained
  write_aliases(user, record)
end

-- Turn the user's new task into a confirmation, or end a confirmation, unless it has been queued again since `score`.
function operations.complete(user, score, start_us)
  if tonumber(redis.call('ZSCORE', alias_tasks_key, user)) ~= score then return end
  local record = read_aliases(user) or create_aliases()
  record.is_unannounced = false
  if score < 0 then
    redis.call('ZADD', alias_tasks_key, string.format('%d', start_us), user)
  else
    redis.call('ZREM', alias_tasks_key, user)
    record.erased_merges = {}
  end
  write_aliases(user, record)
end

for _, operation in ipairs(cmsgpack.unpack(ARGV[1])) do operations[operation[1]](unpack(operation, 2)) end
