-- ARGV: users. Returns their packed histories, with '' for an unknown user, and those of them who have aliases.
local histories = {}
for index, user in ipairs(ARGV) do
  histories[index] = redis.call('GET', prefix .. 'history:' .. user) or ''
end
return { histories, select_aliased_users(ARGV) }
