config_version: 1
cluster_name: stored
provider:
  type: fake
  head_ip: head
  worker_ips: [{host: gpu, ssh_user: ops, ssh_port: 2222, ray_ip: 192.0.2.5, group: gpu}]
docker:
  image: app:1
  container_name: ray
  run_options: [--ulimit nofile=4096, -e A=1]
  engine_options: {HostConfig: {Init: true}}
  disable_shm_size_detection: true
activate: . venv/bin/activate
env: {HF_HOME: /data/hf, HF_TOKEN: not-a-real-one}
file_mounts: {~/app: ./app}
cluster_synced_files: [~/built]
initialization_commands: [mkdir -p data]
setup_commands: [make]
head_start_ray_commands: [$RAY_START_COMMAND]
ray: {port: auto, dashboard_host: 0.0.0.0, persist_head: true, worker_start_params: {num-cpus: 8}}
worker_groups:
  gpu: {resources: {A100: 1}, labels: {zone: a}, setup_commands: [make gpu]}
hooks: {post_start: [warm], on_ready: [serve], pre_stop: [flush]}
