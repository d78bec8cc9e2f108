"""`accelerate launch --config_file accelerate_configs/single_gpu.yaml finetune_lora_dpo.py FLAGS`.

The same program as `lora-dpo train FLAGS`.
"""

import sys

from dpo.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
