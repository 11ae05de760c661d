-- Erasure tombstones. A tombstone is 'USER_HASH DIGEST... CUTOFF', with a digest for each erased idempotency key.
--#include row_owners
local tombstones_key = prefix .. 'forgotten'
local NO_HASH = '\0\0\0\0'
local sub = string.sub

-- Return the tombstone of `user` as {user_hash, cutoff_ms, digests}, where digests is a set; or nil.
local function read_tombstone(user)
  local text = redis.call('HGET', tombstones_key, redis.sha1hex(user))
  if not text then return nil end
  local user_hash, digests, cutoff = string.match(text, '^(%x+) (.-)(%d+)$')
  local tombstone = { user_hash = user_hash, cutoff_ms = tonumber(cutoff), digests = {} }
  for digest in string.gmatch(digests, '%x+') do tombstone.digests[digest] = true end
  return tombstone
end

local function write_tombstone(user, tombstone)
  local parts = { tombstone.user_hash }
  for digest in pairs(tombstone.digests) do parts[#parts + 1] = digest end
  parts[#parts + 1] = string.format('%d', tombstone.cutoff_ms)
  redis.call('HSET', tombstones_key, redis.sha1hex(user), table.concat(parts, ' '))
end

-- Return the digest of an idempotency hash. It omits the event type, so that it covers an order's refund too.
local function compute_digest(user, item_key, hash)
  return sub(redis.sha1hex(user .. item_key .. hash), 1, 12)
end

-- Return the digest of the record at `start` of `packed`, or nil if it has no idempotency hash.
local function get_record_digest(user, packed, start)
  local hash = sub(packed, start + 8, start + 11)
  return hash ~= NO_HASH and compute_digest(user, sub(packed, start, start + 6), hash) or nil
end

-- Add to `tombstone` the digests of the records from `first` to `last` of `packed` that its cutoff covers.
-- Returns whether any was new.
local function add_digests(user, tombstone, packed, first, last)
  local has_new_digest = false
  for start = first, last, RECORD_BYTES do
    local digest = get_record_time(packed, start) <= tombstone.cutoff_ms and get_record_digest(user, packed, start)
    if digest and not tombstone.digests[digest] then
      tombstone.digests[digest] = true
      has_new_digest = true
    end
  end
  return has_new_digest
end

-- Return whether `tombstone` covers the record at `start` of `packed`, by its time or its idempotency hash.
local function is_erased(user, tombstone, packed, start)
  return get_record_time(packed, start) <= tombstone.cutoff_ms
    or tombstone.digests[get_record_digest(user, packed, start) or false]
end

-- Store `tombstone`, and delete the events of `user` that it covers.
local function apply_tombstone(user, tombstone)
  write_tombstone(user, tombstone)
  local function should_delete(history, start) return is_erased(user, tombstone, history, start) end
  if delete_events_and_rows(user, tombstone.user_hash, should_delete) then increment_counters({ erasures = 1 }) end
end
