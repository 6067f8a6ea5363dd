# Starts a whole cluster, and runs a job that reads its own cgroup's limit.
set -e
# Ray's own limits for a worker to start are too short for an emulated CPU.
export RAY_worker_register_timeout_seconds=900
fetchml() { /opt/venv/bin/python -m fetchml_ray "$@"; }
trap 'fetchml down --force' EXIT
mkdir -p job && cd job
fetchml up --cpus 2
fetchml run --memory 200MB -- cat /sys/fs/cgroup/memory.max >limit
grep -qx 209715200 limit
