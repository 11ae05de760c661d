-- ARGV: a user, an experiment, an arm, a time in epoch milliseconds, then all of the experiment's arms.
-- Enrolls the user in that arm, unless they are in one of the arms already. Returns their arm.
--#include enrollments
local user, experiment, arm, time_ms = unpack(ARGV)
local is_arm, enrollments = {}, { { experiment, arm, tonumber(time_ms) } }
for index = 5, #ARGV do is_arm[ARGV[index]] = true end
for _, enrollment in ipairs(read_enrollments(user)) do
  if enrollment[1] ~= experiment then
    enrollments[#enrollments + 1] = enrollment
  elseif is_arm[enrollment[2]] then
    return enrollment[2]
  end
end
write_enrollments(user, enrollments)
return arm
