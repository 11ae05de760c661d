-- ARGV: a page size, and the age in microseconds at which a confirmation is due, or '' for no confirmations.
-- Returns the time in epoch microseconds, and a flat list of the users and the scores of up to a page of new
-- tasks, and of as many confirmations.
local key, page_size, delay_us = prefix .. 'alias_tasks', ARGV[1], tonumber(ARGV[2])
local now_us = get_epoch_microseconds()
local tasks = redis.call('ZREVRANGEBYSCORE', key, 0, '-inf', 'WITHSCORES', 'LIMIT', 0, page_size)
if delay_us then
  local due_us = string.format('%d', now_us - delay_us)
  for _, value in ipairs(redis.call('ZRANGEBYSCORE', key, 0, due_us, 'WITHSCORES', 'LIMIT', 0, page_size)) do
    tasks[#tasks + 1] = value
  end
end
return { now_us, tasks }
