-- Write items from a backup. ARGV: pairs of an item's id and its packed hash.
local item_ids = {}
for index = 1, #ARGV, 2 do
  item_ids[#item_ids + 1] = ARGV[index]
  call_chunked('HSET', prefix .. 'item:' .. ARGV[index], cmsgpack.unpack(ARGV[index + 1]))
end
record_item_changes(item_ids)
