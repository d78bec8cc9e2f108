"""`python -m dpo` is `lora-dpo`."""

import sys

from dpo.cli import main

sys.exit(main())
