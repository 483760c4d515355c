"""`llmdiff finetune`, from a checkout."""

import sys

from openstl_llmdiff.cli import main

if __name__ == "__main__":
    main(["finetune", *sys.argv[1:]])
