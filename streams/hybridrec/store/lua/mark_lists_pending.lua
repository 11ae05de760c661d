-- ARGV: users. Moves those who are in the user changelog to its end, so that their lists are published.
local users = {}
for _, user in ipairs(ARGV) do
  if redis.call('ZSCORE', prefix .. 'users', user) then users[#users + 1] = user end
end
append_to_changelog('users', users)
