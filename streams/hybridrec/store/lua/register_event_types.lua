#!lua flags=allow-oom
-- ARGV: names of event types. Returns each one's code, which never changes once it is assigned.
local FIRST_CODE, LAST_CODE = 3, 254 -- semantics.py has the built-in codes
local key, codes = prefix .. 'kinds', {}
for index, name in ipairs(ARGV) do
  codes[index] = tonumber(redis.call('HGET', key, name) or FIRST_CODE + redis.call('HLEN', key))
  if codes[index] > LAST_CODE then return redis.error_reply('a store holds at most 252 event types') end
  redis.call('HSETNX', key, name, codes[index])
end
return codes
