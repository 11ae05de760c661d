-- Deleting a user's events from their history, and their entries of the hash `revenue`.
--#include alias_records
local revenue_key = prefix .. 'revenue'
local REVENUE_BYTES = 28 -- revenue.py has the layout, which starts with the event's record

-- Return `packed` without its entries of `entry_bytes` for which `should_delete(packed, start)` is true.
local function filter_entries(packed, entry_bytes, should_delete)
  local retained = {}
  for start = 1, #packed, entry_bytes do
    if not should_delete(packed, start) then
      retained[#retained + 1] = string.sub(packed, start, start + entry_bytes - 1)
    end
  end
  return table.concat(retained)
end

-- Delete the revenue entries of `user` for which `should_delete(entries, start)` is true.
local function delete_revenue(user, should_delete)
  local entries = redis.call('HGET', revenue_key, user)
  if not entries then return end
  local retained = filter_entries(entries, REVENUE_BYTES, should_delete)
  if retained == '' then redis.call('HDEL', revenue_key, user) else redis.call('HSET', revenue_key, user, retained) end
end

-- Delete the events of `user` for which `should_delete(history, start)` is true. Returns whether there were any.
local function delete_events(user, should_delete)
  local key = prefix .. 'history:' .. user
  local history = redis.call('GET', key) or ''
  local retained = filter_entries(history, RECORD_BYTES, function(_, start)
    local is_deleted = should_delete(history, start)
    if is_deleted and string.byte(history, start + 7) <= MAX_SALE_CODE then
      redis.call('HINCRBY', prefix .. 'sold', string.sub(history, start, start + 6), -1)
    end
    return is_deleted
  end)
  if #retained == #history then return false end
  if #retained > 0 then redis.call('SET', key, retained) else redis.call('DEL', key) end
  increment_counters({ purchases = (#retained - #history) / RECORD_BYTES, users = #retained == 0 and -1 or 0 })
  if redis.call('HEXISTS', aliases_key, user) == 1 then enqueue_alias_task(user) end
  append_to_changelog('users', { user })
  return true
end
