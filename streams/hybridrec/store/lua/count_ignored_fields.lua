-- ARGV: pairs of a field's name and a count to add.
local MAX_NAMES = 200
local key = prefix .. 'ignored_fields'
for index = 1, #ARGV, 2 do
  local has_room = redis.call('HEXISTS', key, ARGV[index]) == 1 or redis.call('HLEN', key) < MAX_NAMES
  redis.call('HINCRBY', key, has_room and ARGV[index] or 'other', ARGV[index + 1])
end
