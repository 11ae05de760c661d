-- write_items.lua, and row changes whose content is true. An edit's details are the item's {field: JSON}.
-- An item is hidden, by its field `tombstone`, while a table that had a row for it has none.
--#include row_owners
--#include item_hashes
--#include rows
local function write_events(ARGV)
--#include write_items
end

local function write_item(owner, former_contents, edits)
  local key = prefix .. 'item:' .. owner.id
  local latest_version, stored_tombstone = read_field(key, 'tombstone')
  if redis.call('EXISTS', key) == 0 then table.insert(item_changes.content, owner.id) end
  for _, edit in ipairs(edits) do
    if next(edit[4]) then write_item_fields(owner.id, edit[2], edit[4]) end
    if edit[2] > latest_version then latest_version = edit[2] end
  end
  for row_field in pairs(former_contents) do
    owner.emptied_tables[get_table_id(row_field)] = true
    if get_truncation_version(row_field) > latest_version then latest_version = get_truncation_version(row_field) end
  end
  for row_field in pairs(owner.rows) do owner.emptied_tables[get_table_id(row_field)] = nil end
  local tombstone = next(owner.emptied_tables) and 'true' or 'null'
  redis.call('HSET', key, 'tombstone', latest_version .. tombstone)
  if tombstone ~= stored_tombstone then table.insert(item_changes.serving, owner.id) end
end

local reply = write_events_and_rows(write_events, write_item)
flush_item_changes()
return reply
