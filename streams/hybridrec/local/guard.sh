# Runs a command, and terminates it when the parent process exits for any reason.
# Standard input is a pipe that only the parent holds open. The command leads its own process group.
# At end of file the group gets SIGTERM, and SIGKILL after at most 10 seconds.
exec 3<&0 </dev/null
(
  trap '' TERM
  read -r _ <&3
  kill -TERM 0
  kill -CONT 0
  poll_count=0
  while kill -0 $$ 2>/dev/null && [ $poll_count -lt 100 ]; do
    sleep 0.1
    poll_count=$((poll_count + 1))
  done
  kill -KILL 0
) >/dev/null 2>&1 &
exec "$@" 3<&-
