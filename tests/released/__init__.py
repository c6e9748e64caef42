"""What released versions wrote and promised. Add to these files, and never change what is in them."""

import json
from pathlib import Path

FOLDER = Path(__file__).parent
STORES = sorted(FOLDER.glob("*/tuned_configs.json"))
ENTRIES = [entry for path in STORES for entry in json.loads(path.read_text())["entries"]]
