-- write_tags.lua, and row changes whose content is a list of votes, each {+1 or -1, tags}.
--#include row_owners
--#include item_hashes
--#include rows
local function write_events(ARGV)
--#include write_tags
end

local changed_ids, new_vote_count = {}, 0

local function write_item(owner, former_contents)
  for row_field, former_votes in pairs(former_contents) do
    local votes = owner.rows[row_field] and owner.rows[row_field][2] or {}
    former_votes = former_votes or {}
    if cmsgpack.pack(votes) ~= cmsgpack.pack(former_votes) then
      for _, vote in ipairs(former_votes) do add_tag_votes(owner.id, -vote[1], vote[2]) end
      for _, vote in ipairs(votes) do add_tag_votes(owner.id, vote[1], vote[2]) end
      changed_ids[#changed_ids + 1] = owner.id
      new_vote_count = new_vote_count + #votes + #former_votes
    end
  end
end

local reply = write_events_and_rows(write_events, write_item)
record_item_changes(changed_ids)
increment_counters({ tags = new_vote_count })
return reply
