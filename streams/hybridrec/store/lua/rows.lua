-- The part of write_KIND_rows.lua that is the same for every kind. rows.py describes the hash `rows`.
-- The arguments are those of write_KIND.lua, followed by one that is packed {states, truncations, owners}:
--   states       {row field, expected value, new value} for each row whose state is in this shard
--   truncations  the version of a truncation, by table id
--   owners       {owner field, owner id or '', edits}, where an edit is {row field, version, content or false, details},
--                followed by its revenue entries if it has any
-- An owner's field holds packed {owner id, rows, emptied tables}, where rows maps a row field to
-- {version, content}, followed by any revenue entries.
local rows_key = prefix .. 'rows'
local row_states, new_truncations, edited_owners = unpack(cmsgpack.unpack(ARGV[#ARGV]))

local function get_table_id(row_field)
  return string.sub(row_field, -8)
end

local truncation_versions = {}
local function get_truncation_version(row_field)
  local table_id = get_table_id(row_field)
  truncation_versions[table_id] = truncation_versions[table_id] or redis.call('HGET', rows_key, '* ' .. table_id) or ''
  return truncation_versions[table_id]
end

-- Apply `edits` and the truncations to `owner.rows`. Returns the former content, or false, of each row affected.
local function edit_rows(owner, edits)
  local former_contents = {}
  local function set_row(row_field, row)
    if former_contents[row_field] == nil then
      former_contents[row_field] = owner.rows[row_field] and owner.rows[row_field][2] or false
    end
    owner.rows[row_field] = row
  end
  for _, edit in ipairs(edits) do
    local row_field, version, content, _, revenue = unpack(edit)
    local row = owner.rows[row_field]
    if row and version >= row[1] or not row and owner.is_named then
      local is_current = content and version > get_truncation_version(row_field)
      owner.has_new_revenue = owner.has_new_revenue or (is_current and row and row[3] ~= revenue)
      set_row(row_field, is_current and { version, content, revenue } or nil)
    end
  end
  if next(new_truncations) then
    for row_field, row in pairs(owner.rows) do
      if row[1] < get_truncation_version(row_field) then set_row(row_field, nil) end
    end
  end
  return former_contents
end

-- Run `write_events(arguments)`, which is write_KIND.lua, and then the edits. Returns its reply, or 0 with nothing
-- written if a row's state is not the expected one. `write_owner(owner, former_contents, edits)` updates what
-- an owner's rows stand for, and may change `owner.rows` and `owner.emptied_tables`.
local function write_events_and_rows(write_events, write_owner)
  local fields_and_values = {}
  for index, state in ipairs(row_states) do
    if (redis.call('HGET', rows_key, state[1]) or '') ~= state[2] then return 0 end
    fields_and_values[2 * index - 1] = state[1]
    fields_and_values[2 * index] = state[3]
  end
  local reply = write_events({ unpack(ARGV, 1, #ARGV - 1) })
  if reply == 0 then return 0 end
  call_chunked('HSET', rows_key, fields_and_values)
  for table_id, version in pairs(new_truncations) do
    if version > (redis.call('HGET', rows_key, '* ' .. table_id) or '') then
      redis.call('HSET', rows_key, '* ' .. table_id, version)
    end
  end
  for _, edited_owner in ipairs(edited_owners) do
    local owner_field, owner_id, edits = unpack(edited_owner)
    local owner = read_owner(owner_field) or { id = owner_id, rows = {}, emptied_tables = {} }
    owner.is_named = owner_id ~= ''
    local former_contents = edit_rows(owner, edits)
    if next(former_contents) or owner.is_named then
      write_owner(owner, former_contents, edits)
      store_owner(owner_field, owner)
    end
  end
  return reply
end
