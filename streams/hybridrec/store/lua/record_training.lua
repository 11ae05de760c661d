#!lua flags=allow-oom
-- Record a training, and return 1, if the lease is still held. ARGV: the lease's token and the training's
-- record; then, to make its snapshot the latest: the version, the upload's key and chunk count, the data version.
local token, record, version, upload_name, chunk_count, data_version = unpack(ARGV)
local records_key = prefix .. 'snapshots'
local MAX_TRAINING_RECORDS = 100

-- Retain the latest three models, the latest two whose version is a multiple of 50, and the pinned one.
local function delete_old_models()
  local pinned_version = redis.call('HGET', state_key, 'pinned')
  for _, stored_version in ipairs(redis.call('HKEYS', records_key)) do
    local max_age = stored_version % 50 == 0 and 100 or 3
    if version - stored_version >= max_age and stored_version ~= pinned_version then
      redis.call('UNLINK', prefix .. 'model:' .. stored_version)
      redis.call('HDEL', records_key, stored_version)
    end
  end
end

if redis.call('GET', prefix .. 'trainer') ~= token then return 0 end
if version then
  local upload_key = prefix .. upload_name
  if tonumber(version) ~= (redis.call('HGET', state_key, 'model') or 0) + 1 then return 0 end
  if redis.call('LLEN', upload_key) ~= tonumber(chunk_count) then return 0 end
  redis.call('PERSIST', upload_key)
  redis.call('RENAME', upload_key, prefix .. 'model:' .. version)
  redis.call('HSET', state_key, 'model', version, 'seen', data_version)
  redis.call('HSET', records_key, version, record)
  delete_old_models()
end
redis.call('RPUSH', prefix .. 'announcements', record)
redis.call('RPUSH', prefix .. 'trainings', record)
redis.call('LTRIM', prefix .. 'trainings', -MAX_TRAINING_RECORDS, -1)
return 1
