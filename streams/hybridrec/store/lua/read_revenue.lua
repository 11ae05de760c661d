-- ARGV: pairs of a user and their hash in hexadecimal. Returns each one's {history, revenue entries}.
--#include row_owners
local replies = {}
for index = 1, #ARGV, 2 do
  local user, owner = ARGV[index], read_owner(ARGV[index + 1] .. ' purchases')
  local entries = { redis.call('HGET', revenue_key, user) or '' }
  for _, row in pairs(owner and owner.rows or {}) do entries[#entries + 1] = row[3] end
  replies[#replies + 1] = { redis.call('GET', prefix .. 'history:' .. user) or '', table.concat(entries) }
end
return replies
