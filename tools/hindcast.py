"""`llmdiff hindcast`, from a checkout."""

import sys

from openstl_llmdiff.cli import main

if __name__ == "__main__":
    main(["hindcast", *sys.argv[1:]])
