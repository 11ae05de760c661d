-- Read one page of a changelog. ARGV: its name, the sequence number to start after, the page size, and what to read.
-- Returns three parallel lists: sequence numbers, members, and values (histories, packed item hashes, or '' if only
-- `ids` are read). For `joined` histories, a fourth lists the members who have aliases.
local MAX_PAGE_BYTES = 2000000
local changelog, cursor, page_size, content = unpack(ARGV)
local entries = redis.call('ZRANGEBYSCORE', prefix .. changelog, '(' .. cursor, '+inf', 'WITHSCORES', 'LIMIT', 0, page_size)
local sequence_numbers, members, values, page_bytes = {}, {}, {}, 0
for index = 1, #entries / 2 do
  members[index] = entries[2 * index - 1]
  sequence_numbers[index] = tonumber(entries[2 * index])
  if content == 'ids' then
    values[index] = ''
  elseif changelog == 'users' then
    values[index] = redis.call('GET', prefix .. 'history:' .. members[index]) or ''
  else
    values[index] = cmsgpack.pack(redis.call('HGETALL', prefix .. 'item:' .. members[index]))
  end
  page_bytes = page_bytes + #values[index]
  if page_bytes > MAX_PAGE_BYTES then break end
end
local is_joined = changelog == 'users' and content == 'joined'
return { sequence_numbers, members, values, is_joined and select_aliased_users(members) or {} }
