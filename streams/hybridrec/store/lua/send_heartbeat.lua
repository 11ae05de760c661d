#!lua flags=allow-oom
-- ARGV: a group, a member's id, its metadata, and its session timeout in milliseconds (0 to leave).
-- Returns the id and the metadata of each live member, alternating. A member's field holds 'EXPIRY METADATA'.
local group, member_id, metadata, timeout_ms = unpack(ARGV)
local key, now_ms = prefix .. group, math.floor(get_epoch_microseconds() / 1000)
redis.call('HSET', key, member_id, string.format('%d ', now_ms + timeout_ms) .. metadata)
local members, live_members = redis.call('HGETALL', key), {}
for index = 1, #members, 2 do
  local expiry_ms, member_metadata = string.match(members[index + 1], '^(%d+) (.*)')
  if tonumber(expiry_ms) > now_ms then
    live_members[#live_members + 1] = members[index]
    live_members[#live_members + 1] = member_metadata
  else
    redis.call('HDEL', key, members[index])
  end
end
return live_members
