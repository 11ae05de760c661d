-- Reading and writing an owner's field of the hash `rows`, which rows.lua describes.
--#include deletions

-- Return {id, rows, emptied_tables}, or nil.
local function read_owner(owner_field)
  local packed = redis.call('HGET', prefix .. 'rows', owner_field)
  if not packed then return nil end
  local owner_id, rows, emptied_tables = unpack(cmsgpack.unpack(packed))
  return { id = owner_id, rows = rows, emptied_tables = emptied_tables }
end

local function store_owner(owner_field, owner)
  if next(owner.rows) or next(owner.emptied_tables) then
    redis.call('HSET', prefix .. 'rows', owner_field, cmsgpack.pack({ owner.id, owner.rows, owner.emptied_tables }))
  else
    redis.call('HDEL', prefix .. 'rows', owner_field)
  end
end

-- Delete the records for which `should_delete(records, start)` is true from the rows of a user's `owner`.
local function filter_row_records(owner, should_delete)
  for row_field, row in pairs(owner.rows) do
    local records = filter_entries(row[2], RECORD_BYTES, should_delete)
    local revenue = row[3] and filter_entries(row[3], REVENUE_BYTES, should_delete)
    owner.rows[row_field] = #records > 0 and { row[1], records, revenue } or nil
  end
end

-- As delete_events, and also from the user's rows and revenue. `user_hash` is hexadecimal.
local function delete_events_and_rows(user, user_hash, should_delete)
  local owner = read_owner(user_hash .. ' purchases')
  if owner then
    filter_row_records(owner, should_delete)
    store_owner(user_hash .. ' purchases', owner)
  end
  delete_revenue(user, should_delete)
  return delete_events(user, should_delete)
end
