"""Add what is new in the public surface to its listing, and write the API reference again."""

import argparse
import sys

from scripts.surface import COMMAND, LISTING, REFERENCE, ROOT, pin, reference
from scripts.surface.names import public_names

if __name__ == "__main__":
    parser = argparse.ArgumentParser(COMMAND, description=__doc__)
    parser.add_argument(
        "--break", dest="breaking", action="store_true", help="accept removals and changes"
    )
    options = parser.parse_args()
    names = public_names(ROOT)
    REFERENCE.write_text(reference.page_of(names), encoding="utf-8")
    try:
        added = pin.extend(LISTING, pin.all_facts(names), breaking=options.breaking)
    except pin.Broken as error:
        sys.exit(str(error))
    print(f"{len(added)} new in {LISTING.relative_to(ROOT)}")
