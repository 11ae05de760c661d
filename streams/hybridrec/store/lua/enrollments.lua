-- The hash `enrollments` and the changelog `enrolled`, which enrollments.py describes.
local enrollments_key = prefix .. 'enrollments'

-- Return the list of {experiment, arm, time} of `user`.
local function read_enrollments(user)
  local packed = redis.call('HGET', enrollments_key, user)
  return packed and cmsgpack.unpack(packed) or {}
end

local function write_enrollments(user, enrollments)
  redis.call('HSET', enrollments_key, user, cmsgpack.pack(enrollments))
  append_to_changelog('enrolled', { user })
end

-- Delete the enrollments of `user` up to `until_ms`. With the last, a tombstone replaces the id in the changelog.
local function delete_enrollments(user, user_hash, until_ms)
  local enrollments, retained = read_enrollments(user), {}
  for _, enrollment in ipairs(enrollments) do
    if enrollment[3] > until_ms then retained[#retained + 1] = enrollment end
  end
  if #retained == #enrollments then return end
  if #retained > 0 then return write_enrollments(user, retained) end
  redis.call('HDEL', enrollments_key, user)
  redis.call('ZREM', prefix .. 'enrolled', user)
  local digits = string.rep('0', 16 - #user_hash) .. user_hash
  local hash_bytes = string.gsub(digits, '..', function(pair) return string.char(tonumber(pair, 16)) end)
  append_to_changelog('enrolled', { '\255' .. hash_bytes })
end
