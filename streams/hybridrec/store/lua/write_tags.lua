-- Apply one shard's part of a batch of tag events. Returns 0 if its checkpoints were not as expected, else {}.
-- ARGV[3], if the shard has events: a packed list of {item, idempotency key or '', +1 or -1, tags}.
--#include item_hashes
if not advance_checkpoints() then return 0 end
if not ARGV[3] then return {} end

local changed_ids = {}
for _, vote in ipairs(cmsgpack.unpack(ARGV[3])) do
  local item_id, idempotency_key, vote_change, tags = unpack(vote)
  if idempotency_key == '' or redis.call('SADD', prefix .. 'tag_ids', idempotency_key) == 1 then
    add_tag_votes(item_id, vote_change, tags)
    changed_ids[#changed_ids + 1] = item_id
  end
end
record_item_changes(changed_ids)
increment_counters({ tags = #changed_ids })
return {}
