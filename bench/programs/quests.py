"""Usage: python quests.py SEED SCALE

Grows quest trees, saves and reloads them as JSON, and replaces them at random.
"""

import json
import random
import sys
from typing import Any

Quest = dict[str, Any]


def make_quest(depth: int) -> Quest:
    """A quest with up to `depth` levels of steps."""
    bits = random.getrandbits(32)
    steps = (bits >> 8) % 4 if depth else 0
    return {
        "title": f"quest-{bits}",
        "text": "word " * (bits % 24),
        "place": (bits / 7, bits / 11),
        "rewards": [f"item-{bits % 997 + slot}" for slot in range(bits % 5)],
        "steps": [make_quest(depth - 1) for _ in range(steps)],
    }


def count_words(quest: Quest) -> int:
    """In the quest and all its steps."""
    return len(quest["text"].split()) + sum(map(count_words, quest["steps"]))


def main() -> None:
    """Prints the number of words that were read."""
    random.seed(int(sys.argv[1]))
    quests = [make_quest(3) for _ in range(1 + int(1800 * float(sys.argv[2])))]
    words = 0
    for _ in range(2 * len(quests)):
        saved, replaced = random.randrange(len(quests)), random.randrange(len(quests))
        quests[saved] = json.loads(json.dumps(quests[saved]))
        words += count_words(quests[replaced])
        quests[replaced] = make_quest(3)
    print(words)


if __name__ == "__main__":
    main()
