"""A click log in which each item is followed by the next."""

from pathlib import Path

ITEMS = [f"{letter}{number}" for letter in "abc" for number in (*range(8), 9, 17)]
rows = [
    f"u{user},{ITEMS[(3 * user + step) % 30]},{1_899_000_000 + 60 * step}"
    for user in range(40)
    for step in range(9)
]
Path("clicks.csv").write_text("\n".join(["user,item,timestamp", *rows]))
