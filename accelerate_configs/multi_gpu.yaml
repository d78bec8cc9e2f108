# DDP on one machine. For more than two GPUs, add --num_processes N to `accelerate launch`.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 1
num_processes: 2
use_cpu: false
