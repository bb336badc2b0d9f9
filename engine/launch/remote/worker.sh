# Functions that manage one job on one host. `launch ssh` sends this file to bash, followed by a call.
# They use $job, the job's folder, and $worker, this host's folder inside it.

# Prints the ids of the job's processes. Each has inherited MAXDECK_JOB, even if its parent has died.
job_processes() {
  grep --files-with-matches --null-data --line-regexp --fixed-strings "MAXDECK_JOB=$job" /proc/[0-9]*/environ \
    2> /dev/null | cut -d / -f 3
}

# Succeeds if the file $1 in the worker's folder has the id of one of the job's processes.
is_alive() {
  [ -s "$worker/$1" ] && job_processes | grep --quiet --line-regexp --file "$worker/$1"
}

# Runs the line of bash $1 in its own session, so that it outlives the connection. A parent records its exit code.
start_worker() {
  local parent='echo $$ > ../parent-pid; bash -c "echo \$\$ > ../pid; $1"; echo $? > ../exit-code'
  cd "$worker/files" || return
  MAXDECK_JOB=$job nohup setsid bash -c "$parent" bash "$1" > ../output.log 2>&1 < /dev/null &
  for _ in $(seq 300); do
    [ -s ../pid ] && return
    sleep 0.1
  done
  return 1
}

# Prints "running", "lost", "absent" or the exit code, and then the last $1 lines of output.
report_worker() {
  local state=absent
  [ -e "$worker/pid" ] && state=lost
  is_alive parent-pid && state=running
  [ -s "$worker/exit-code" ] && state=$(< "$worker/exit-code")
  echo "maxdeck-worker: $state"
  tail --lines "$1" "$worker/output.log" 2> /dev/null || true
}

# Gives the job $1 seconds to save and exit, and then kills whatever is left of it, which may still hold the chips.
stop_worker() {
  if is_alive pid; then
    kill -TERM "$(< "$worker/pid")"
    local deadline=$((SECONDS + $1))
    while [ ! -s "$worker/exit-code" ] && [ $SECONDS -lt $deadline ]; do sleep 0.2; done
  fi
  for _ in $(seq 300); do
    [ -z "$(job_processes)" ] && return
    job_processes | xargs kill -KILL 2> /dev/null
    sleep 0.1
  done
  echo "These processes of the job cannot be killed:" $(job_processes) >&2
  return 1
}
