"""Writes the data for the recipes' results, from the nouns of Princeton University's WordNet 3.0.

python -m benchmarks.wordnet wordnet.jsonl

It needs Debian's wordnet-base. A record is a definition, its word, and the category that WordNet's
lexicographers filed it under.
"""

import json
import sys
from pathlib import Path

NOUNS = Path("/usr/share/wordnet/data.noun")
CATEGORIES = {"04": "act", "05": "animal", "06": "artifact", "18": "person", "20": "plant"}


def main(path: str) -> None:
    if not NOUNS.exists():
        sys.exit(f"{NOUNS} is missing. Install it with: apt-get install wordnet-base")
    with Path(path).open("w") as file:
        for line in NOUNS.read_text().splitlines():
            head, _, gloss = line.partition(" | ")
            if not gloss or (fields := head.split())[1] not in CATEGORIES:
                continue
            word, text = fields[4].replace("_", " "), gloss.partition('; "')[0].strip()
            record = {
                "text": text,
                "label": CATEGORIES[fields[1]],
                "prompt": f"name the noun: {text}",
                "completion": word,
                "messages": [
                    {"role": "user", "content": f"Define: {word}"},
                    {"role": "assistant", "content": text},
                ],
            }
            file.write(json.dumps(record) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
