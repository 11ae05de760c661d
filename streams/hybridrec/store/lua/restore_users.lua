-- ARGV: `aliases`, `enrollments` or `revenue`, then pairs of a user and their field of that hash in a backup.
--#include alias_records
--#include enrollments
local hash_name = ARGV[1]
for index = 2, #ARGV, 2 do
  local user, packed = ARGV[index], ARGV[index + 1]
  if hash_name == 'aliases' then
    local record = decode_aliases(packed)
    record.user_count_offset = 0 -- the task derives it, and puts the user in the changelog
    write_aliases(user, record)
    enqueue_alias_task(user)
  elseif hash_name == 'enrollments' then
    write_enrollments(user, cmsgpack.unpack(packed))
  else
    redis.call('HSET', prefix .. hash_name, user, packed)
  end
end
