"""Time parts of the package against their peers. See docs/performance.md."""

import sys

from openstl_llmdiff.cli import main

if __name__ == "__main__":
    main(["benchmark", *sys.argv[1:]])
