-- Erasing a user, and storing a merge that no erasure covers. A merge is {time, into, idempotency hash or 0}.
--#include tombstones
--#include enrollments

local function compute_merge_digest(user, merge)
  return merge[3] > 0 and compute_digest(user, '>' .. merge[2], merge[3])
end

local function is_merge_erased(user, tombstone, merge)
  return merge[1] <= tombstone.cutoff_ms or tombstone.digests[compute_merge_digest(user, merge)]
end

-- Move `merge` to the erased merges of `record`, which keep one entry for each user to be told.
local function erase_merge(record, merge)
  for _, erased in ipairs(record.erased_merges) do
    if erased[2] == merge[2] then
      erased[1] = math.max(erased[1], merge[1])
      return
    end
  end
  table.insert(record.erased_merges, merge)
end

-- Erase the merges of `record` that `tombstone` covers, and add their digests to it.
local function erase_merges(user, tombstone, record)
  local retained = {}
  for _, merge in ipairs(record.merges) do
    if is_merge_erased(user, tombstone, merge) then
      local digest = compute_merge_digest(user, merge)
      if digest then tombstone.digests[digest] = true end
      erase_merge(record, merge)
    else
      retained[#retained + 1] = merge
    end
  end
  record.merges = retained
end

-- Add `merge` to the earliest merges of `user`. Of two with one idempotency hash and target, the earlier counts.
local function add_merge(user, merge)
  local record = read_aliases(user) or create_aliases()
  for index, stored in ipairs(record.merges) do
    if stored[2] == merge[2] and (stored[1] == merge[1] or (merge[3] > 0 and stored[3] == merge[3])) then
      if stored[1] <= merge[1] then return end
      table.remove(record.merges, index)
      break
    end
  end
  table.insert(record.merges, merge)
  local tombstone = read_tombstone(user)
  if tombstone then
    erase_merges(user, tombstone, record)
    write_tombstone(user, tombstone)
  end
  table.sort(record.merges, function(left, right) return left[1] < right[1] end)
  if table.remove(record.merges, MAX_MERGES_PER_VISITOR + 1) == merge then return end
  write_aliases(user, record)
  enqueue_alias_task(user)
end

-- Apply `erasure`, whose times erasures.py describes: {user, their hash, idempotency hash or 0, stated time,
-- cutoff, stored limit, visitor limit}. `is_inherited` says that it is not in Kafka.
-- Returns the final cutoff, or nil if an earlier erasure covers this one.
local function erase_user(erasure, is_inherited)
  local user, user_hash, idempotency_hash, stated_time_ms, cutoff_ms, stored_limit_ms, visitor_limit_ms = unpack(erasure)
  local tombstone = read_tombstone(user) or { user_hash = user_hash, cutoff_ms = -1, digests = {} }
  local own_digest = idempotency_hash > 0 and compute_digest(user, '', idempotency_hash)
  if stated_time_ms <= tombstone.cutoff_ms or tombstone.digests[own_digest] then return nil end
  local function extend_cutoff(time_ms)
    if time_ms <= stored_limit_ms then cutoff_ms = math.max(cutoff_ms, time_ms) end
  end
  local history, record = redis.call('GET', prefix .. 'history:' .. user) or '', read_aliases(user)
  for start = 1, #history, RECORD_BYTES do extend_cutoff(get_record_time(history, start)) end
  for _, merge in ipairs(record and record.merges or {}) do extend_cutoff(merge[1]) end
  tombstone.cutoff_ms = cutoff_ms
  if own_digest then tombstone.digests[own_digest] = true end
  if record then
    erase_merges(user, tombstone, record)
    record.limit_ms = math.max(record.limit_ms, visitor_limit_ms)
    record.is_unannounced = record.is_unannounced or is_inherited
    write_aliases(user, record)
    enqueue_alias_task(user)
  end
  add_digests(user, tombstone, history, 1, #history)
  apply_tombstone(user, tombstone)
  delete_enrollments(user, user_hash, math.max(cutoff_ms, visitor_limit_ms))
  return cutoff_ms
end
