-- write_purchases.lua, and row changes whose content is packed records. An edit's details are their items' ids.
--#include row_owners
--#include erasure
--#include rows
local function write_events(ARGV)
--#include write_purchases
end

local function iter_records(records)
  return string.gmatch(records or '', string.rep('.', RECORD_BYTES))
end

-- Return what makes two records one event, or nil without an idempotency hash. A rating is a purchase.
local function get_identity(record)
  local type_code, hash = string.byte(record, 8), string.sub(record, 9, 12)
  if hash == NO_HASH then return nil end
  return string.sub(record, 1, 7) .. string.char(type_code > MAX_SALE_CODE and type_code or 0) .. hash
end

-- Drop the records of the changed rows that the user's erasure covers.
local function drop_erased_records(owner, former_contents)
  local tombstone = read_tombstone(owner.id)
  if not tombstone then return end
  local has_new_digest = false
  for row_field in pairs(former_contents) do
    local records = owner.rows[row_field] and owner.rows[row_field][2] or ''
    has_new_digest = add_digests(owner.id, tombstone, records, 1, #records) or has_new_digest
  end
  if has_new_digest then apply_tombstone(owner.id, tombstone) end
  filter_row_records(owner, function(records, start) return is_erased(owner.id, tombstone, records, start) end)
end

local changed_users, new_item_ids = {}, {}

-- Append `records`, a list, to the history of `user`. `edits` have the ids of their items.
local function append_records(user, records, edits)
  local item_ids = {}
  for _, edit in ipairs(edits) do
    local index = 0
    for record in iter_records(edit[3]) do
      index = index + 1
      item_ids[record] = edit[4][index]
    end
  end
  for _, record in ipairs(records) do
    local item_key = string.sub(record, 1, 7)
    if redis.call('HEXISTS', prefix .. 'sold', item_key) == 0 then new_item_ids[#new_item_ids + 1] = item_ids[record] end
    redis.call('HINCRBY', prefix .. 'sold', item_key, string.byte(record, 8) <= MAX_SALE_CODE and 1 or 0)
  end
  local is_new_user = redis.call('APPEND', prefix .. 'history:' .. user, table.concat(records)) == #records * RECORD_BYTES
  increment_counters({ purchases = #records, users = is_new_user and 1 or 0 })
end

-- Replace the former records of the changed rows, and any other sender's copy of their events, by the new ones.
local function write_user(owner, former_contents, edits)
  drop_erased_records(owner, former_contents)
  local new_records, obsolete_counts, obsolete_identities, retained_counts = {}, {}, {}, {}
  for row_field, former_records in pairs(former_contents) do
    local records = owner.rows[row_field] and owner.rows[row_field][2] or false
    if records == former_records then
      former_contents[row_field] = nil
    else
      for record in iter_records(former_records) do
        obsolete_counts[record] = (obsolete_counts[record] or 0) + 1
        obsolete_identities[get_identity(record) or ''] = true
      end
      for record in iter_records(records) do
        new_records[#new_records + 1] = record
        obsolete_identities[get_identity(record) or ''] = true
      end
    end
  end
  obsolete_identities[''] = nil
  if next(obsolete_identities) then
    for row_field, row in pairs(owner.rows) do
      if former_contents[row_field] == nil then
        for record in iter_records(row[2]) do retained_counts[record] = (retained_counts[record] or 0) + 1 end
      end
    end
  end
  if next(obsolete_counts) or next(obsolete_identities) then
    delete_events(owner.id, function(history, start)
      local record = string.sub(history, start, start + RECORD_BYTES - 1)
      for _, counts in ipairs({ retained_counts, obsolete_counts }) do
        if (counts[record] or 0) > 0 then
          counts[record] = counts[record] - 1
          return counts == obsolete_counts
        end
      end
      return obsolete_identities[get_identity(record) or '']
    end)
    delete_revenue(owner.id, function(entries, start)
      return obsolete_identities[get_identity(string.sub(entries, start, start + RECORD_BYTES - 1)) or '']
    end)
  end
  if #new_records > 0 then append_records(owner.id, new_records, edits) end
  if #new_records > 0 or owner.has_new_revenue then changed_users[#changed_users + 1] = owner.id end
end

local reply = write_events_and_rows(write_events, write_user)
if reply == 0 then return 0 end
register_item_ids(new_item_ids)
record_new_events(changed_users)
return { reply[1] or {}, has_new_alias_tasks }
