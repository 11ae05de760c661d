-- Apply one shard's part of a batch of item updates. Returns 0 if its checkpoints were not as expected, else {}.
-- ARGV[3], if the shard has events: a packed list of {item, write version, {field: JSON}}.
--#include item_hashes
if not advance_checkpoints() then return 0 end
if not ARGV[3] then return {} end

for _, update in ipairs(cmsgpack.unpack(ARGV[3])) do write_item_fields(unpack(update)) end
flush_item_changes()
return {}
