# Installs Lockstep for one job, on a cluster that lacks it:
#   pip wheel --no-deps --wheel-dir wheels .
#   ray job submit --working-dir . --runtime-env configs/ray/runtime-env.yaml -- ...
# Build the wheel for the cluster's Python and processor. Ray does not upload what .gitignore lists.
pip:
  packages:
    - lockstep-serve @ file://${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/wheels/lockstep_serve-0.1.0-cp311-cp311-linux_x86_64.whl
excludes: [.git, .venv, build]
