-- Apply one shard's part of a batch of purchases. Returns 0 if its checkpoints were not as expected. Otherwise it
-- returns {user, cutoff} for each erasure whose cutoff is later than its stated time, and whether it queued alias tasks.
-- If the shard has events, ARGV[3] is the packed header {users, each user's record count, each record's item id,
-- erasures, merges, visitors}, and ARGV[4] the records, grouped by user. ARGV[5] has each record's alternate
-- idempotency hash and ARGV[6] its value, unless they are empty.
--#include erasure
if not advance_checkpoints() then return 0 end
if not ARGV[3] then return {} end
local users, record_counts, item_ids, erasures, merges, visitors = unpack(cmsgpack.unpack(ARGV[3]))
local records, alternate_hashes, values = ARGV[4], ARGV[5] ~= '' and ARGV[5], ARGV[6] ~= '' and ARGV[6]
local PURCHASE_CODE, RATING_CODE = 0, 1
local MIN_RECORDS_TO_INDEX = 301 -- from this many new records, indexing a history beats searching it
local sub, byte, find = string.sub, string.byte, string.find

-- Return the alternate idempotency hash of the new record at `start`, or nil.
local function get_alternate_hash(start)
  local offset = (start - 1) / RECORD_BYTES * 4
  local hash = alternate_hashes and sub(alternate_hashes, offset + 1, offset + 4)
  return hash ~= NO_HASH and hash or nil
end

---- Erasures and merges. An erasure is applied to its user's new visitors, and new merges are checked against it.

for _, visitor in ipairs(visitors) do add_visitor(unpack(visitor)) end
local extended_erasures = {}
for _, erasure in ipairs(erasures) do
  local cutoff_ms = erase_user(erasure, false)
  if cutoff_ms and cutoff_ms > erasure[4] then extended_erasures[#extended_erasures + 1] = { erasure[1], cutoff_ms } end
end
for _, merge in ipairs(merges) do add_merge(unpack(merge)) end

---- Deduplication. A record's identity is its first 12 bytes: the item key, the type code and the idempotency hash.
-- A purchase and a rating of it are one event, so a rating's identity has PURCHASE_CODE.

-- Return the identity of the record at `start` of `packed`; with `hash`, if given, as its idempotency hash.
local function get_identity(packed, start, hash)
  local type_code = byte(packed, start + 7)
  if type_code ~= RATING_CODE and not hash then return sub(packed, start, start + 11) end
  if type_code == RATING_CODE then type_code = PURCHASE_CODE end
  return sub(packed, start, start + 6) .. string.char(type_code) .. (hash or sub(packed, start + 8, start + 11))
end

-- Return the start of each record of `history`, by identity.
local function index_history(history)
  local starts = {}
  for start = 1, #history, RECORD_BYTES do starts[get_identity(history, start)] = start end
  return starts
end

-- Return whether a record of `history` starts with `bytes`.
local function has_record(history, bytes)
  local match = find(history, bytes, 1, true)
  while match and match % RECORD_BYTES ~= 1 do match = find(history, bytes, match + 1, true) end
  return match ~= nil
end

-- Return whether `identity`, whose item is `item_key`, is in the set `identities` or in `history`.
-- `stored_hashes` caches whether each idempotency hash occurs in `history`, since the lines of an order share one.
local function has_event(history, identities, stored_hashes, identity, item_key)
  if identities[identity] then return true end
  local hash = sub(identity, 9)
  if stored_hashes[hash] == nil then stored_hashes[hash] = find(history, hash, 1, true) ~= nil end
  if not stored_hashes[hash] then return false end
  return has_record(history, identity)
    or (byte(identity, 8) == PURCHASE_CODE and has_record(history, item_key .. '\1' .. hash))
end

-- Copy the duplicate ratings at `starts` of `records` into the stored events at `key` that have no rating, or
-- an older and different one. Returns whether any event changed.
local function update_ratings(key, starts)
  local stored_starts, has_changed = index_history(redis.call('GET', key)), false
  for _, start in ipairs(starts) do
    local stored_start = stored_starts[get_identity(records, start)]
      or stored_starts[get_identity(records, start, get_alternate_hash(start))]
    local stored = redis.call('GETRANGE', key, stored_start - 1, stored_start + RECORD_BYTES - 2)
    local is_different = struct.unpack('>I3', stored, 18) % 2 ^ 22 ~= struct.unpack('>I3', records, start + 17) % 2 ^ 22
    local is_newer = get_record_time(records, start) > get_record_time(stored, 1)
    if byte(stored, 8) == PURCHASE_CODE or (is_different and is_newer) then
      redis.call('SETRANGE', key, stored_start + 6, '\1' .. sub(stored, 9, 12) .. sub(records, start + 12, start + 19))
      has_changed = true
    end
  end
  return has_changed
end

---- Revenue.

local revenue_users, new_revenue = {}, {} -- the latter has a list of entries for each of the former

-- Queue a revenue entry for the accepted record at `start`, unless its value is negative.
local function add_revenue(user, start)
  local offset = (start - 1) / RECORD_BYTES * 8
  if byte(values, offset + 1) >= 128 then return end
  if revenue_users[#revenue_users] ~= user then
    revenue_users[#revenue_users + 1] = user
    new_revenue[#revenue_users] = {}
  end
  table.insert(new_revenue[#revenue_users], sub(records, start, start + RECORD_BYTES - 1) .. sub(values, offset + 1, offset + 8))
end

local function write_revenue()
  local users_and_entries = {}
  for index, entries in ipairs(call_chunked('HMGET', revenue_key, revenue_users)) do
    users_and_entries[2 * index - 1] = revenue_users[index]
    users_and_entries[2 * index] = (entries or '') .. table.concat(new_revenue[index])
  end
  call_chunked('HSET', revenue_key, users_and_entries)
end

---- Appending each user's new records.

local has_tombstones = redis.call('EXISTS', tombstones_key) == 1
local changed_users, new_record_count, new_user_count = {}, 0, 0
local item_keys, ids_of_item_keys, sales = {}, {}, {}
local start = 1
for user_index, user in ipairs(users) do
  local key, record_count = prefix .. 'history:' .. user, record_counts[user_index]
  local tombstone = has_tombstones and read_tombstone(user)
  if tombstone and add_digests(user, tombstone, records, start, start + record_count * RECORD_BYTES - 1) then
    apply_tombstone(user, tombstone)
  end
  local accepted_runs, run_start = {}, start -- runs of consecutive accepted records
  local history, identities, stored_hashes -- loaded at the first record that has an idempotency hash
  local duplicate_ratings
  for _ = 1, record_count do
    local item_key = sub(records, start, start + 6)
    local type_code, hash1, hash2, hash3, hash4 = byte(records, start + 7, start + 11)
    local alternate_hash = alternate_hashes and get_alternate_hash(start)
    local is_accepted = not tombstone or not (
      is_erased(user, tombstone, records, start)
      or (alternate_hash and tombstone.digests[compute_digest(user, item_key, alternate_hash)])
    )
    if is_accepted and hash1 + hash2 + hash3 + hash4 > 0 then
      if not history then
        history, identities, stored_hashes = redis.call('GET', key) or '', {}, {}
        if record_count >= MIN_RECORDS_TO_INDEX then history, identities = '', index_history(history) end
      end
      -- A function call for each record is measurable, and only a rating's identity differs from its bytes.
      local identity = type_code == RATING_CODE and get_identity(records, start) or sub(records, start, start + 11)
      is_accepted = not has_event(history, identities, stored_hashes, identity, item_key)
      if is_accepted and alternate_hash then
        local alternate_identity = get_identity(records, start, alternate_hash)
        is_accepted = not has_event(history, identities, stored_hashes, alternate_identity, item_key)
      end
      if is_accepted then
        identities[identity] = true
      elseif type_code == RATING_CODE then
        duplicate_ratings = duplicate_ratings or {}
        duplicate_ratings[#duplicate_ratings + 1] = start
      end
    end
    if is_accepted then
      if not sales[item_key] then
        item_keys[#item_keys + 1] = item_key
        ids_of_item_keys[#item_keys] = item_ids[(start - 1) / RECORD_BYTES + 1]
      end
      sales[item_key] = (sales[item_key] or 0) + (type_code <= MAX_SALE_CODE and 1 or 0)
      if values then add_revenue(user, start) end
    else
      accepted_runs[#accepted_runs + 1] = sub(records, run_start, start - 1)
      run_start = start + RECORD_BYTES
    end
    start = start + RECORD_BYTES
  end
  local accepted = table.concat(accepted_runs) .. sub(records, run_start, start - 1)
  if #accepted > 0 then
    if redis.call('APPEND', key, accepted) == #accepted then new_user_count = new_user_count + 1 end
    new_record_count = new_record_count + #accepted / RECORD_BYTES
  end
  local has_new_rating = duplicate_ratings and update_ratings(key, duplicate_ratings)
  if #accepted > 0 or has_new_rating then changed_users[#changed_users + 1] = user end
end

local keys_and_totals, new_item_ids = {}, {}
for index, old_total in ipairs(call_chunked('HMGET', prefix .. 'sold', item_keys)) do
  keys_and_totals[2 * index - 1] = item_keys[index]
  keys_and_totals[2 * index] = string.format('%d', (old_total or 0) + sales[item_keys[index]])
  if not old_total then new_item_ids[#new_item_ids + 1] = ids_of_item_keys[index] end
end
call_chunked('HSET', prefix .. 'sold', keys_and_totals)
register_item_ids(new_item_ids)
increment_counters({ purchases = new_record_count, users = new_user_count })
write_revenue()
record_new_events(changed_users)
return { extended_erasures, has_new_alias_tasks }
