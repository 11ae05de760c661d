#!lua flags=allow-oom
-- ARGV: a time in epoch milliseconds, a user, and their hash in hexadecimal. Deletes their events up to that time,
-- other than dismissals.
--#include row_owners
local until_ms = tonumber(ARGV[1])
local DISMISSAL_CODE = 255
local function is_expired(history, start)
  return get_record_time(history, start) <= until_ms and string.byte(history, start + 7) ~= DISMISSAL_CODE
end
delete_events_and_rows(ARGV[2], ARGV[3], is_expired)
