"""Follow docs/tutorial.md in the current folder: write each file that it shows, and run each command."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"


def main() -> None:
    for language, text in re.findall(r"(?ms)^```(\w+)[^\n]*\n(.*?)^```$", PAGE.read_text()):
        if language == "sh":
            subprocess.run(["bash", "-euxo", "pipefail", "-c", text], check=True)
        else:
            path = Path(text.partition("\n")[0].removeprefix("# "))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)


if __name__ == "__main__":
    main()
