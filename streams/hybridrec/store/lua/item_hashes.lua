-- Writing an item's hash. These fields hold the version of their latest write, followed by a JSON value:
--   FIELD        a catalogue field
--   @NAME        an attribute; null once it is cleared
--   attributes   null; it has cleared every attribute of an earlier version
--   %ROW_FIELD   the names of the attributes that a row of a Debezium table has
-- The votes for a tag are the field '#TAG'.
local WRITE_VERSION_LENGTH = 39
-- No model depends on these fields, or on an attribute.
local SERVING_FIELDS = { price = true, available = true, expires = true, deleted = true, tombstone = true }

-- Return the version and the JSON value of `field`; '' and nil if it was never written.
local function read_field(key, field)
  local stored = redis.call('HGET', key, field)
  if not stored then return '', nil end
  return string.sub(stored, 1, WRITE_VERSION_LENGTH), string.sub(stored, WRITE_VERSION_LENGTH + 1)
end

-- Write `field` unless it has a later `version`. Returns whether its value changed from `default` or the stored one.
local function write_field(key, field, version, value, default)
  local stored_version, stored_value = read_field(key, field)
  if version <= stored_version then return false end
  redis.call('HSET', key, field, version .. value)
  return value ~= (stored_value or default)
end

-- Clear the attributes that were written before `version`. Returns whether any had a value.
local function clear_attributes(key, version)
  write_field(key, 'attributes', version, 'null')
  local has_changed = false
  for _, field in ipairs(redis.call('HKEYS', key)) do
    if string.sub(field, 1, 1) == '@' then
      local stored_version, stored_value = read_field(key, field)
      if stored_version < version and stored_value ~= 'null' then
        redis.call('HSET', key, field, stored_version .. 'null')
        has_changed = true
      end
    end
  end
  return has_changed
end

-- Record the attribute names of a row, and clear those that only the earlier of its two states has.
-- Returns whether an attribute changed.
local function write_row_attribute_names(key, field, version, names)
  local later_version, later_names = read_field(key, field)
  local earlier_names = names
  if version > later_version then
    redis.call('HSET', key, field, version .. names)
    earlier_names = later_names or '[]'
    later_version, later_names = version, names
  end
  local is_kept, has_changed = {}, false
  for _, name in ipairs(cjson.decode(later_names)) do is_kept[name] = true end
  for _, name in ipairs(cjson.decode(earlier_names)) do
    if not is_kept[name] then has_changed = write_field(key, '@' .. name, later_version, 'null') or has_changed end
  end
  return has_changed
end

-- The items that this script has changed. Only `content` is a reason to train.
local item_changes = { content = {}, serving = {} }

-- Write those of `fields`, {name: JSON}, that have no later `version`, and add the item to `item_changes`.
local function write_item_fields(item_id, version, fields)
  local key = prefix .. 'item:' .. item_id
  local has_content_change = redis.call('EXISTS', key) == 0
  local has_serving_change = false
  local clear_version
  for field, value in pairs(fields) do
    local marker = string.sub(field, 1, 1)
    if marker == '@' then
      clear_version = clear_version or read_field(key, 'attributes')
      local current_value = version < clear_version and 'null' or value
      has_serving_change = write_field(key, field, version, current_value) or has_serving_change
    elseif marker == '%' then
      has_serving_change = write_row_attribute_names(key, field, version, value) or has_serving_change
    elseif field == 'attributes' then
      has_serving_change = clear_attributes(key, version) or has_serving_change
    elseif SERVING_FIELDS[field] then
      has_serving_change = write_field(key, field, version, value, 'null') or has_serving_change
    else
      has_content_change = write_field(key, field, version, value, 'null') or has_content_change
    end
  end
  if has_content_change then
    table.insert(item_changes.content, item_id)
  elseif has_serving_change then
    table.insert(item_changes.serving, item_id)
  end
end

-- Move `item_changes` to the catalogue's changelog. The counter `serving_advance` sums how far changes that are
-- not content have moved its head, so the head less that counter moves only with content.
local function flush_item_changes()
  increment_counters({ edits = record_item_changes(item_changes.content) })
  local old_head = redis.call('HGET', state_key, 'catalogue_changed') or 0
  if record_item_changes(item_changes.serving) > 0 then
    local advance = redis.call('HGET', state_key, 'catalogue_changed') - old_head
    increment_counters({ serving_advance = string.format('%d', advance) })
  end
  item_changes = { content = {}, serving = {} }
end

-- Add `vote_change` to the votes for each of `tags`.
local function add_tag_votes(item_id, vote_change, tags)
  local key = prefix .. 'item:' .. item_id
  for _, tag in ipairs(tags) do
    if redis.call('HINCRBY', key, '#' .. tag, vote_change) == 0 then redis.call('HDEL', key, '#' .. tag) end
  end
end
