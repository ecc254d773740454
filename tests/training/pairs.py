"""A few preference pairs, and runs on them."""

from tests.support import picture, write_json


def pair_records(folder, count, name="pairs", size=(48, 48)):
    """Prompts and answers of many lengths, and an image of its own for each pair."""
    return [
        {
            "id": str(n),
            "image": str(picture(folder / name / f"{n}.png", size, seed=[n, len(name)])),
            "prompt": "What is " + "really " * (n % 3) + "there?",
            "chosen": "a red" + " box" * (n * 7 % 5),
            "rejected": "the blue" + " circle" * (n * 3 % 4),
        }
        for n in range(count)
    ]


def pair_file(folder, count, name="pairs"):
    return write_json(folder / name / "pairs.jsonl", pair_records(folder, count, name))
